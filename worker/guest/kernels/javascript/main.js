// The JavaScript kernel's loop: takes a job, runs it, and reports how it ended.
'use strict';

const { inspect } = require('node:util');
const channel = require('./channel.js');
const { findBackground, linger, noteIdle } = require('./linger.js');
const modules = require('./modules.js');
const { NotPlain, TooLarge, encode, shortened, shortenedName } = require('./plain.js');
const { define, forgetStdin, install, runCell, runtime } = require('./runtime.js');
const watchdog = require('./watchdog.js');

// A cell may declare any of these names for itself.
const { Buffer, Error, Math, Number, Object, Reflect, TypeError, process } = globalThis;
const { stringify } = JSON;
const global = globalThis;

const INLINE_BYTES = 32 << 10;
const MAX_CALL_BYTES = 512 << 10;
const MAX_MESSAGE_CHARACTERS = 8000;
const REPR_STYLE = { depth: 6, maxArrayLength: 1000, maxStringLength: null };
const FAILURES = { save: 'SaveFailed', load: 'LoadFailed' };
const EXITED = Symbol('process.exit');
let options = {};
let calls = 0;

class ToolError extends Error {
  name = 'ToolError';
}

const maxPartBytes = () => Math.min(32 << 20, (options.memory_mb ?? 1024) * (1 << 16));
const warn = (text) => channel.writeAll(2, Buffer.from(text));

// Returns a short text for the `done` message. A long one is sent as a part instead, and the result is undefined.
function inline(job, name, text) {
  if (text === undefined || Buffer.byteLength(text) <= INLINE_BYTES) return text;
  const body = Buffer.from(text);
  channel.send(stringify({ type: 'part', count: job.request.count, name, size: body.length }), body);
  return undefined;
}

// As Node does when a script ends. A handler may set another exit code, call process.exit() or throw.
function runExitHandlers(job, outcome) {
  job.outcome = outcome;
  process.exitCode = outcome.exitCode;
  try {
    process.emit('exit', outcome.exitCode);
    return { ...outcome, exitCode: Number(process.exitCode ?? 0) & 0xff };
  } catch (thrown) {
    if (thrown === EXITED || outcome.error) return outcome;
    return { exitCode: 1, error: require('./errors.js').describe(thrown, job.filename) };
  }
}

// The first call for a job decides its result.
function finish(job, outcome) {
  if (runtime.job !== job) return;
  const endsScript = job.request.last && !job.outcome && !job.interrupted;
  const { exitCode, value, repr, error, lost } = endsScript ? runExitHandlers(job, outcome) : outcome;
  if (runtime.job !== job) return;
  watchdog.protect();
  if (modules.watched.size && job.filename) modules.reportChanges(job.request.code, warn);
  runtime.job = null;
  for (const cleanup of job.cleanups) cleanup();
  forgetStdin();
  process.exitCode = undefined;
  const done = { __proto__: null, type: 'done', count: job.request.count, exit_code: exitCode, lost };
  done.repr = inline(job, 'repr', repr && shortened(repr, maxPartBytes() / 2));
  done.error = error && {
    __proto__: null,
    name: shortenedName(error.name),
    message: shortened(error.message, MAX_MESSAGE_CHARACTERS),
    traceback: inline(job, 'traceback', error.traceback && shortened(error.traceback, maxPartBytes() / 2)),
  };
  const encoded = inline(job, 'value', value);
  channel.send(encoded === undefined ? stringify(done) : `${stringify(done).slice(0, -1)},"value":${encoded}}`);
}

function stop(job, outcome) {
  if (job) job.stopped = true;
  if (job) finish(job, outcome);
}

function fail(job, thrown) {
  if (thrown === EXITED) return;
  finish(job, { exitCode: 1, error: require('./errors.js').describe(thrown, job.filename) });
}

const refuse = (job, name, message) => finish(job, { exitCode: 1, error: { name, message } });

function succeed(job, result) {
  const outcome = { exitCode: Number(process.exitCode ?? 0) & 0xff };
  if (result === undefined) return finish(job, outcome);
  try {
    outcome.value = encode(result, maxPartBytes());
  } catch (reason) {
    if (job.request.type === 'invoke') {
      if (reason instanceof TooLarge) return refuse(job, 'ValueTooLarge', `the handler's result is ${reason.message}`);
      if (!(reason instanceof NotPlain)) return fail(job, reason);
      return refuse(job, 'ResultNotPlain', `the handler's result must be plain data, but holds ${reason.message}`);
    }
    if (reason instanceof TooLarge) warn(`The result has no value, because it is ${reason.message}.\n`);
  }
  try {
    outcome.repr = inspect(result, REPR_STYLE);
  } catch (reason) {
    outcome.repr = `<${typeof result}, whose inspection threw ${reason?.name}: ${reason?.message}>`;
  }
  return finish(job, outcome);
}

function settle(job, then) {
  linger(job, (hasFinished) => {
    if (!hasFinished) warn('The cell left timers or operations running. Await them to get their output.\n');
    then();
  });
}

// Blocks until the answer comes, so that a call works with `await` and without.
function callTool(name, args) {
  const { job } = runtime;
  if (!job?.request.tools?.includes(name)) throw new ToolError(`${name} is not among this job's tools`);
  let encoded;
  try {
    encoded = encode(args, MAX_CALL_BYTES);
  } catch (reason) {
    throw new TypeError(`the arguments of ${name}() must be plain data, but hold ${reason.message}`);
  }
  const call = ++calls;
  const head = stringify({ type: 'tool_call', count: job.request.count, call, name, kwargs: {} });
  watchdog.protect();
  channel.send(`${head.slice(0, -1)},"args":${encoded}}`);
  watchdog.allowBreak();
  for (;;) {
    const { call: answered, value = null, error = null } = channel.receive();
    if (Number(answered) !== call) continue;
    if (error !== null) throw new ToolError(typeof error === 'string' ? error : (error.message ?? stringify(error)));
    return value;
  }
}

function prepare(job) {
  const { env, globals, tools } = job.request;
  for (const [name, value] of Object.entries(env ?? {})) {
    const before = process.env[name];
    job.cleanups.push(() => (before === undefined ? delete process.env[name] : (process.env[name] = before)));
    process.env[name] = value;
  }
  if (env?.NODE_PATH !== undefined) job.cleanups.push(modules.followNodePath(env.NODE_PATH));
  for (const [name, value] of Object.entries(globals ?? {})) define(name, value);
  for (const name of tools ?? []) {
    const hidden = Object.getOwnPropertyDescriptor(global, name);
    const tool = (...args) => callTool(name, args);
    define(name, tool);
    job.cleanups.push(() => {
      if (global[name] !== tool) return;
      if (hidden) Reflect.defineProperty(global, name, hidden);
      else Reflect.deleteProperty(global, name);
    });
  }
}

function begin(request) {
  runtime.job = { request, cleanups: [], stopped: false, background: findBackground() };
  watchdog.allowBreak();
  return runtime.job;
}

async function checkpoint(job) {
  try {
    finish(job, { exitCode: 0, lost: await require('./checkpoint.js').handle(job) });
  } catch (thrown) {
    refuse(job, FAILURES[job.request.type], `${thrown?.message}`);
  }
}

async function run(job) {
  const { request } = job;
  try {
    prepare(job);
    const missing = (message) => refuse(job, 'HandlerNotFound', message);
    const result = await (request.type === 'invoke'
      ? require('./invoke.js').callHandler(job, options, missing)
      : runCell(job));
    const end = () => succeed(job, result);
    settle(job, request.last ? () => (process.emit('beforeExit', 0) ? settle(job, end) : end()) : end);
  } catch (thrown) {
    fail(job, thrown);
  }
}

// An uncaught error in a callback fails the job, unless it may come from work that an earlier job left running.
function onUncaught(thrown) {
  const { job } = runtime;
  if (!job?.filename || thrown === EXITED) return;
  const error = require('./errors.js').describe(thrown, job.filename);
  if (!job.background.exists || error.traceback.includes(job.filename)) stop(job, { exitCode: 1, error });
  else warn(`Uncaught, in the background: ${error.traceback}`);
}

function onMessage(message) {
  if (message.type === 'setup') {
    options = message.options ?? {};
    // These otherwise load on first use, and by then a cell may have removed their folder.
    if (options.writable) for (const name of ['./errors.js', './invoke.js', './checkpoint.js']) require(name);
    noteIdle();
    channel.send(stringify({ type: 'ready', interpreter: `node ${process.versions.node}` }));
  } else if (message.type === 'execute' || message.type === 'invoke') {
    run(begin(message));
  } else if (message.type === 'save' || message.type === 'load') {
    checkpoint(begin(message));
  }
}

process.on('SIGINT', () => {
  const name = FAILURES[runtime.job?.request.type] ?? 'Interrupted';
  if (runtime.job) runtime.job.interrupted = true;
  stop(runtime.job, { exitCode: 130, error: { name, message: 'interrupted' } });
});
// Node's own printing is off, since it would warn of what the kernel does to start.
process.on('warning', ({ name, message }) => runtime.job?.filename && warn(`${name}: ${message}\n`));
process.on('uncaughtException', onUncaught);
process.on('unhandledRejection', onUncaught);
global.ToolError = ToolError;
install();
modules.install();
watchdog.start();
process.exit = (code) => {
  stop(runtime.job, { ...runtime.job?.outcome, exitCode: Number(code ?? process.exitCode ?? 0) & 0xff });
  throw EXITED;
};
channel.listen(onMessage);
