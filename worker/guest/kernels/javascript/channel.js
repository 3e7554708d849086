// The kernel's end of its socket to the guest: lines of JSON, as docs/internals/kernels.md describes.
'use strict';

const { readSync, writeSync } = require('node:fs');
const { Socket } = require('node:net');

const { Atomics, Buffer, process } = globalThis;
const { parse } = JSON;
const [INPUT, OUTPUT] = [3, 4];
const NEWLINE = 10;
const sleeper = new Int32Array(new SharedArrayBuffer(4));
const chunk = Buffer.allocUnsafe(1 << 16);
let received = Buffer.alloc(0);

// Retries until a descriptor that does not block is ready.
function blocking(operation) {
  for (let waitMs = 0.05; ; waitMs = waitMs < 4 ? waitMs * 2 : waitMs) {
    try {
      return operation();
    } catch (error) {
      if (error.code !== 'EAGAIN' && error.code !== 'EINTR') throw error;
      Atomics.wait(sleeper, 0, 0, waitMs);
    }
  }
}

function writeAll(descriptor, bytes) {
  for (let done = 0; done < bytes.length; ) done += blocking(() => writeSync(descriptor, bytes, done));
}

function send(line, body) {
  writeAll(OUTPUT, Buffer.from(`${line}\n`));
  if (body) writeAll(OUTPUT, body);
}

function append(size) {
  received = Buffer.concat([received, chunk.subarray(0, size)]);
}

function take() {
  const end = received.indexOf(NEWLINE);
  if (end < 0) return null;
  const line = received.toString('utf8', 0, end);
  received = received.subarray(end + 1);
  return parse(line);
}

// Blocks the event loop until a message comes.
function receive() {
  for (;;) {
    const message = take();
    if (message) return message;
    const size = blocking(() => readSync(INPUT, chunk));
    if (size === 0) process.reallyExit(0);
    append(size);
  }
}

function listen(onMessage) {
  function callback(size) {
    append(size);
    for (let message; (message = take()); ) onMessage(message);
  }
  const socket = new Socket({ fd: INPUT, readable: true, writable: false, onread: { buffer: chunk, callback } });
  for (const event of ['end', 'error']) socket.on(event, () => process.reallyExit(0));
}

module.exports = { listen, receive, send, writeAll };
