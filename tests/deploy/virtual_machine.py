"""A Debian 13 machine with Debian's own kernel, under QEMU's emulation, for what this machine's kernel cannot show."""

import base64
import json
import os
import secrets
import socket

from harness import images
from harness.machine import SUDO, cached, install, program, run, say, wait_until
from harness.servers.server import Server

PACKAGES = "linux-image-cloud-amd64, systemd-sysv, libpam-systemd, dbus-user-session, udev, qemu-guest-agent"
PACKAGES += ", iproute2, socat, procps, docker.io, docker-cli, apparmor"
SANDBOX_TAR = "/srv/sandbox.tar"
OUTSIDE = "10.0.2.100"


def _system(needs):
    """A folder with vmlinuz, initrd.img and disk."""

    def build(directory):
        install("mmdebstrap", "debian-archive-keyring", "e2fsprogs")
        say("Building a virtual machine from Debian's packages")
        root = directory / "root"
        satisfy = f'chroot "$1" apt-get satisfy -qq -y --no-install-recommends "{PACKAGES}, {needs}"'
        hooks = [satisfy, f"upload {images.minimal().tar} {SANDBOX_TAR}"]
        hooks += [f"download /{name} {directory / name}" for name in ("vmlinuz", "initrd.img")]
        options = [f"--dpkgopt={option}" for option in images.DPKG_OPTIONS]
        options += [f"--customize-hook={hook}" for hook in hooks]
        try:
            run(*SUDO, "mmdebstrap", "--variant=minbase", *options, images.SUITE, root)
            (directory / "disk").touch()
            run(*SUDO, program("mke2fs", "e2fsprogs"), "-q", "-t", "ext4", "-d", root, directory / "disk", "4G")
        finally:
            run(*SUDO, "rm", "-rf", "--one-file-system", root)

    return cached("machine", (PACKAGES, needs, images.minimal().tag), build)


class VirtualMachine(Server):
    """Has the packages in `needs`, and forgets all writes. Its only network is `ports` of this machine's loopback."""

    def __init__(self, needs, ports):
        super().__init__()
        self.needs, self.ports = needs, ports

    def launch(self):
        assert os.uname().machine == "x86_64", "the virtual machine is built for x86-64 only"
        system, socat = _system(self.needs), program("socat", "socat")
        forwards = [f"guestfwd=tcp:{OUTSIDE}:{port}-cmd:{socat} - TCP:127.0.0.1:{port}" for port in self.ports]
        self.spawn(
            program("qemu-system-x86_64", "qemu-system-x86"),
            *("-nodefaults", "-nographic", "-no-reboot", "-accel", "tcg", "-smp", 2, "-m", "2G", "-serial", "stdio"),
            *("-kernel", system / "vmlinuz", "-initrd", system / "initrd.img"),
            *("-append", "root=/dev/vda rw console=ttyS0 net.ifnames=0 mitigations=off panic=-1"),
            *("-drive", f"file={system / 'disk'},format=raw,if=virtio,snapshot=on"),
            *("-nic", ",".join(["user,model=virtio-net-pci,restrict=on", *forwards])),
            *("-chardev", "socket,id=agent,path=agent,server=on,wait=off", "-device", "virtio-serial"),
            *("-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"),
        )

    def _ask(self, command, timeout=60, **arguments):
        """Answers to questions that were given up may come first, so each has an id."""
        question = {"execute": command, "arguments": arguments, "id": secrets.token_hex(8)}
        with socket.socket(socket.AF_UNIX) as link, link.makefile() as lines:
            link.settimeout(timeout)
            link.connect(str(self.directory / "agent"))
            link.sendall(json.dumps(question).encode() + b"\n")
            for answer in map(json.loads, lines):
                if answer.get("id") == question["id"]:
                    assert "return" in answer, answer
                    return answer["return"]
        raise ConnectionError("the virtual machine has gone")

    def answers(self):
        return self._ask("guest-ping", timeout=5) == {}

    def start(self):
        super().start()
        self.sh("systemctl is-system-running --wait; ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up")
        for port in self.ports:
            self.sh(f"systemd-run socat TCP-LISTEN:{port},bind=127.0.0.1,fork TCP:{OUTSIDE}:{port}")
        return self

    def sh(self, script, stdin=b"", timeout=300):
        """Runs it as root, and returns its stdout."""
        command = {"path": "/bin/bash", "arg": ["-euo", "pipefail", "-c", script]}
        command |= {"capture-output": True, **({"input-data": base64.b64encode(stdin).decode()} if stdin else {})}
        started = self._ask("guest-exec", **command)

        def ended():
            status = self._ask("guest-exec-status", **started)
            return status["exited"] and status

        status = wait_until(ended, script, timeout, interval=0.2)
        out, err = (base64.b64decode(status.get(f"{name}-data", "")).decode() for name in ("out", "err"))
        assert status.get("exitcode") == 0, f"{script}\n{out}{err}"
        return out
