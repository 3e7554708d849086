// What a cell sees: its globals, its standard streams, and the helpers that rewritten code calls.
'use strict';

const { createReadStream } = require('node:fs');
const Module = require('node:module');
const { resolve } = require('node:path');
const { Writable } = require('node:stream');
const { pathToFileURL } = require('node:url');
const { runInThisContext } = require('node:vm');
const { writeAll } = require('./channel.js');
const { watchImport } = require('./modules.js');
const { RUNTIME, rewriteCell } = require('./rewrite.js');

const { Buffer, Map, Object, Promise, Reflect, SyntaxError, TypeError, Uint8Array, clearTimeout, process } = globalThis;
const global = globalThis;
const workspace = process.cwd();
const cellPath = `${workspace}/[cell].js`;
const sources = new Map(); // By file name.
// The globals before any cell, for modules that load late. Undefined for those that Node loads on first use.
const builtins = { __proto__: null };
let stdin = null;

// What a checkpoint needs to know.
const initialEnv = { ...process.env };
const declared = new Set();
const constants = new WeakSet(); // The getters that stand for the cells' `const` variables.
const scripts = new Set(); // As they ran, after rewriting.
const imported = new Map();

function noteImport(how, name, options, exported) {
  if (how === 'import' && /^\.{0,2}\//.test(name)) watchImport(resolve(workspace, `${name}`));
  imported.set(`${how} ${name}`, { how, name: `${name}`, options, exported });
  return exported;
}

// Only code compiled as a module in the workspace resolves import() from there.
const importer = new Module(cellPath);
importer._compile('module.exports = (name, options) => import(name, options);', cellPath);

function define(name, value) {
  declared.add(name);
  const descriptor = { value, writable: true, enumerable: true, configurable: true };
  if (!Reflect.defineProperty(global, name, descriptor)) Reflect.set(global, name, value);
}

const runtime = {
  job: null,
  never: { then() {} },
  boxIfLive: (job, value) => (job?.stopped ? null : [value]),
  unbox: (box) => box[0],
  unlessPromise: (value) => (value instanceof Promise ? undefined : value),
  meta: { url: pathToFileURL(cellPath).href, filename: cellPath, dirname: workspace },
  import: async (name, options) => noteImport('import', name, options, await importer.exports(name, options)),

  // A null member is the whole namespace.
  async importMembers(name, options, members) {
    const namespace = await runtime.import(name, options);
    const missing = members.find((member) => member !== null && !(member in namespace));
    if (missing) throw new SyntaxError(`The module '${name}' does not provide an export named '${missing}'`);
    return members.map((member) => (member === null ? namespace : namespace[member]));
  },

  seal(names) {
    for (const name of names) {
      const value = global[name];
      const set = () => {
        throw new TypeError('Assignment to constant variable.');
      };
      const get = () => value;
      constants.add(get);
      Reflect.defineProperty(global, name, { get, set, enumerable: true, configurable: true });
    }
  },
};

function remember(source, kind) {
  const filename = `<${kind} ${sources.size + 1}>`;
  sources.set(filename, source);
  return filename;
}

function runScript(script, filename) {
  scripts.add(script);
  return runInThisContext(script, { filename, displayErrors: false });
}

function runCell(job) {
  job.filename = remember(job.request.code, 'cell');
  const { declared: names, functions, body } = rewriteCell(job.request.code);
  const cell = runScript(body, job.filename);
  for (const name of names) define(name, global[name]);
  if (functions) runScript(functions, job.filename);
  return cell.call(global);
}

// The stream writes synchronously, so its output stays in order with that of child processes. It keeps no state that
// the watchdog could leave half changed when it stops a cell.
function openOutput(fd) {
  const stream = Object.assign(new Writable(), { fd, _isStdio: true });
  stream.write = (data, encoding, callback = encoding) => {
    const bytes = typeof data === 'string' ? Buffer.from(data, typeof encoding === 'string' ? encoding : 'utf8') : data;
    if (!(bytes instanceof Uint8Array)) throw new TypeError('The "chunk" argument must be a string or a Buffer');
    if (runtime.job) writeAll(fd, bytes);
    if (typeof callback === 'function') process.nextTick(callback);
    return true;
  };
  stream.end = (data) => {
    if (data && typeof data !== 'function') stream.write(data);
    stream.emit('finish');
    return stream;
  };
  return stream;
}

// The timers of a job that was stopped never fire.
function tieToJob(name) {
  const start = global[name];
  function tied(callback, ...rest) {
    if (typeof callback !== 'function') return start(callback);
    const { job } = runtime;
    const timer = start(function (...values) {
      return job?.stopped ? clearTimeout(timer) : callback.apply(this, values);
    }, ...rest);
    return timer;
  }
  global[name] = Object.defineProperties(tied, Object.getOwnPropertyDescriptors(start));
}

function forgetStdin() {
  stdin?.removeAllListeners().on('error', () => {}).pause();
  stdin = null;
}

function install() {
  Object.defineProperty(global, RUNTIME, { value: runtime });
  const [stdout, stderr] = [openOutput(1), openOutput(2)];
  Object.defineProperties(process, {
    stdin: { get: () => (stdin ??= createReadStream(null, { fd: 0, autoClose: false })), configurable: true },
    stdout: { get: () => stdout, configurable: true },
    stderr: { get: () => stderr, configurable: true },
  });
  tieToJob('setTimeout');
  tieToJob('setInterval');
  const module = Object.assign(new Module(cellPath), { filename: cellPath });
  const load = Module.createRequire(cellPath);
  const require = Object.assign((name) => noteImport('require', name, undefined, load(name)), load, { main: module });
  Object.assign(global, { require, module, exports: module.exports, __filename: cellPath, __dirname: workspace });
  process.execArgv = [];
  process.argv = [process.execPath, cellPath];
  for (const name of Object.getOwnPropertyNames(global)) {
    if (name !== RUNTIME) builtins[name] = Reflect.getOwnPropertyDescriptor(global, name).value;
  }
}

module.exports = {
  ...{ define, forgetStdin, install, remember, runCell, runScript, runtime, sources, workspace },
  ...{ builtins, constants, declared, imported, initialEnv, scripts },
};
