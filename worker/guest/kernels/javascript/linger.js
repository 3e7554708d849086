// Gives the callbacks that a cell left behind a moment to run, as they would in a script.
'use strict';

const { imported, runtime } = require('./runtime.js');

const { Date, clearInterval, process, setImmediate, setInterval, setTimeout } = globalThis;
const LISTED = /^(Timeout|Immediate|ProcessWrap)$|Req/;
// Code that may start work which Node does not list, even though the cell imports nothing.
const STARTS_UNLISTED = /fetch|crypto|Stream|Blob|module/;
const ALL_LISTED = /^(node:)?(assert|buffer|events|fs|os|path|perf_hooks|process|readline|timers|url|util)(\/|$)/;
const POLL_MS = 5;
const limits = { lingerMs: 1000 };
let idleResources = 0;
let idleHandles = [];
let isStillBusy = false; // An earlier job gave up waiting for work that Node does not list.

const countListed = (all = process.getActiveResourcesInfo()) => all.filter((kind) => LISTED.test(kind)).length;
const isServing = (handle) => handle.server || typeof handle.listen === 'function';

// Call before any cell has run.
function noteIdle() {
  idleResources = process.getActiveResourcesInfo().filter((kind) => !LISTED.test(kind)).length;
  idleHandles = process._getActiveHandles();
}

// What earlier jobs have left running, which the job that now begins does not wait for.
function findBackground() {
  const resources = process.getActiveResourcesInfo();
  const hasResources = resources.length > idleResources;
  const handles = hasResources ? process._getActiveHandles() : idleHandles;
  return { exists: hasResources || isStillBusy, listed: countListed(resources), handles };
}

// drain() takes half as long as a short cell, so skip it for a session that has only used modules such as `fs`, whose
// work Node lists.
function mayHaveUnlisted(code) {
  for (const { name } of imported.values()) if (!ALL_LISTED.test(name)) return true;
  return isStillBusy || STARTS_UNLISTED.test(code);
}

// Node does not list the work of zlib, crypto, workers or connections. It only tells, by `beforeExit`, when nothing
// keeps its loop alive. So this unrefs servers and earlier jobs' handles while it waits for that event.
function drain(job, untilMs, then) {
  const theirs = process.rawListeners('beforeExit');
  const released = [];
  const release = () => {
    for (const handle of process._getActiveHandles()) {
      if (!handle.unref || !(isServing(handle) || job.background.handles.includes(handle))) continue;
      handle.unref();
      released.push(handle);
    }
  };
  const poll = setInterval(() => (Date.now() < untilMs ? release() : end(false)), POLL_MS).unref();
  const onDrained = () => end(true);
  function restore() {
    clearInterval(poll);
    process.off('beforeExit', onDrained);
    for (const listener of theirs.splice(0).reverse()) process.prependListener('beforeExit', listener);
    for (const handle of released.splice(0)) handle.ref();
  }
  function end(isDrained) {
    restore();
    setImmediate(() => runtime.job === job && then(isDrained));
  }
  job.cleanups.push(restore);
  process.removeAllListeners('beforeExit').on('beforeExit', onDrained);
  release();
}

// Waits for the cell's pending work, and calls `then` with whether it finished in time. If the job ends first, `then`
// is not called.
function linger(job, then, untilMs = Date.now() + limits.lingerMs) {
  setImmediate(() => {
    if (runtime.job !== job) return undefined;
    if (countListed() > job.background.listed) {
      return Date.now() < untilMs ? setTimeout(linger, 1, job, then, untilMs) : then(false);
    }
    // An earlier job's timer would never let the loop drain.
    if (job.background.listed || !mayHaveUnlisted(job.request.code)) return then(true);
    const wasBusy = isStillBusy;
    return drain(job, wasBusy ? 0 : untilMs, (isDrained) => {
      isStillBusy = !isDrained;
      then(isDrained || wasBusy);
    });
  });
}

module.exports = { findBackground, limits, linger, noteIdle };
