#include "worker/guest/process/ipc.h"

#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <unistd.h>

/* What Linux spends on each, beside the data. An allocation may be rounded up to twice its size. */
#define OBJECT_BYTES 2048
#define MESSAGE_BYTES 128
#define SEMAPHORE_BYTES 128

int64_t ipc_held_bytes(void) {
    struct shm_info memory = {0};
    struct msginfo queues = {0};
    struct seminfo semaphores = {0};
    shmctl(0, SHM_INFO, (struct shmid_ds *)&memory);
    msgctl(0, MSG_INFO, (struct msqid_ds *)&queues);
    semctl(0, 0, SEM_INFO, &semaphores);
    int64_t objects = (int64_t)memory.used_ids + queues.msgpool + semaphores.semusz;
    return objects * OBJECT_BYTES + (int64_t)memory.shm_rss * getpagesize() + 2 * (int64_t)queues.msgtql +
           (int64_t)queues.msgmap * MESSAGE_BYTES + (int64_t)semaphores.semaem * SEMAPHORE_BYTES;
}

/* Each *_INFO call returns the highest index in use, and each *_STAT_ANY the id at an index, whatever its mode. */
bool ipc_remove_all(uid_t creator) {
    bool removed = false;
    for (int i = shmctl(0, SHM_INFO, (struct shmid_ds *)&(struct shm_info){0}); i >= 0; i--) {
        struct shmid_ds info;
        int id = shmctl(i, SHM_STAT_ANY, &info);
        removed |= id >= 0 && info.shm_perm.cuid == creator && shmctl(id, IPC_RMID, NULL) == 0;
    }
    for (int i = msgctl(0, MSG_INFO, (struct msqid_ds *)&(struct msginfo){0}); i >= 0; i--) {
        struct msqid_ds info;
        int id = msgctl(i, MSG_STAT_ANY, &info);
        removed |= id >= 0 && info.msg_perm.cuid == creator && msgctl(id, IPC_RMID, NULL) == 0;
    }
    for (int i = semctl(0, 0, SEM_INFO, &(struct seminfo){0}); i >= 0; i--) {
        struct semid_ds info;
        int id = semctl(i, 0, SEM_STAT_ANY, &info);
        removed |= id >= 0 && info.sem_perm.cuid == creator && semctl(id, 0, IPC_RMID) == 0;
    }
    return removed;
}
