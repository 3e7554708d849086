// A thread that stops the main thread's code when a busy loop keeps the SIGINT listener from running.
'use strict';

const { isMainThread, Worker, workerData } = require('node:worker_threads');

const { Atomics } = globalThis;
const [PROTECTED, BREAKABLE, BREAKING] = [0, 1, 2];
const PATIENCE_MS = 100;
const state = isMainThread ? new Int32Array(new SharedArrayBuffer(4)) : workerData;

function watch() {
  const { Session } = require('node:inspector');
  // Node's public API delivers signals only to the main thread, so this uses an internal one.
  require('internal/process/signal').startListeningIfSignal('SIGINT');
  process.on('SIGINT', () => {
    if (Atomics.wait(state, 0, BREAKABLE, PATIENCE_MS) !== 'timed-out') return;
    if (Atomics.compareExchange(state, 0, BREAKABLE, BREAKING) !== BREAKABLE) return;
    const session = new Session();
    session.connectToMainThread();
    session.post('Runtime.terminateExecution', () => {
      session.disconnect();
      Atomics.store(state, 0, BREAKABLE);
      Atomics.notify(state, 0);
    });
  });
  setInterval(() => {}, 1 << 30);
}

function start() {
  const worker = new Worker(__filename, { workerData: state, stdout: true, stderr: true });
  worker.on('error', () => {}); // A Node without the inspector still works; a stuck cell then costs the variables.
  worker.unref();
}

// Keeps the watchdog from stopping the main thread until allowBreak(). If a stop has already begun, it happens here.
function protect() {
  while (Atomics.compareExchange(state, 0, BREAKABLE, PROTECTED) === BREAKING) Atomics.wait(state, 0, BREAKING, 10);
  Atomics.notify(state, 0);
}

function allowBreak() {
  Atomics.compareExchange(state, 0, PROTECTED, BREAKABLE);
}

if (isMainThread) module.exports = { start, protect, allowBreak };
else watch();
