// Saves the cells' variables and the process's settings to a file, and loads them in a fresh kernel.
'use strict';

const { Buffer } = require('node:buffer');
const { readFileSync, writeFileSync } = require('node:fs');
const process = require('node:process');
const { deserialize, serialize } = require('node:v8');
const { Encoder, decode } = require('./graph.js');
const { shortenedName } = require('./plain.js');
const { RUNTIME } = require('./rewrite.js');
const { builtins, constants, declared, define, initialEnv, runtime, workspace } = require('./runtime.js');

const { Error, Object, Reflect } = builtins;
const HEADER = Buffer.from('sandfleet javascript 1\n');
const MAX_LOST = 1000;

function variableNames() {
  return Object.getOwnPropertyNames(globalThis).filter((name) => {
    if (!(name in builtins)) return name !== RUNTIME;
    const [before, { value }] = [builtins[name], Reflect.getOwnPropertyDescriptor(globalThis, name)];
    return declared.has(name) || (before !== undefined && !Object.is(before, value));
  });
}

function readSettings() {
  const names = Object.keys({ ...initialEnv, ...process.env }).filter((name) => process.env[name] !== initialEnv[name]);
  const folder = process.cwd();
  return { folder: folder === workspace ? null : folder, env: names.map((name) => [name, process.env[name]]) };
}

function applySettings({ folder, env }) {
  for (const [name, value] of env) {
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  }
  try {
    if (folder) process.chdir(folder);
  } catch {
    // It was outside the workspace, and is gone.
  }
}

function encode(names, tooLarge) {
  const [encoder, variables, lost] = [new Encoder(), [], []];
  for (const name of names) {
    try {
      const { value, get } = Reflect.getOwnPropertyDescriptor(globalThis, name);
      if (tooLarge.includes(name) || (get && !constants.has(get))) throw new Error('not saved');
      const first = encoder.nodes.length;
      const reference = encoder.add(get ? get() : value);
      variables.push({ name, reference, isConstant: !!get, first, end: encoder.nodes.length });
    } catch {
      lost.push(name);
    }
  }
  return { nodes: encoder.nodes, variables, lost, settings: readSettings() };
}

function save(path) {
  const [names, tooLarge] = [variableNames(), []];
  for (;;) {
    const state = encode(names, tooLarge);
    try {
      writeFileSync(path, HEADER);
      writeFileSync(path, serialize(state), { flag: 'a' });
      return state.lost;
    } catch (error) {
      if (!['ENOSPC', 'EDQUOT'].includes(error.code) || !state.variables.length) throw error;
      const sizeOf = ({ reference, first, end }) => serialize([reference, state.nodes.slice(first, end)]).length;
      tooLarge.push(state.variables.map((one) => [sizeOf(one), one.name]).sort(([a], [b]) => b - a)[0][1]);
    }
  }
}

async function load(path, job) {
  const bytes = readFileSync(path);
  if (!bytes.subarray(0, HEADER.length).equals(HEADER)) throw new Error('not a checkpoint of this version');
  const { nodes, variables, lost, settings } = deserialize(bytes.subarray(HEADER.length));
  applySettings(settings);
  const { resolve, isBroken } = await decode(nodes);
  if (job.stopped) return [];
  for (const { name, reference, isConstant } of variables) {
    if (isBroken(reference)) {
      lost.push(name);
    } else {
      define(name, resolve(reference));
      if (isConstant) runtime.seal([name]);
    }
  }
  return lost;
}

// Runs a `save` or a `load`, and returns the answer's `lost` list.
async function handle(job) {
  const { type, path } = job.request;
  const lost = (type === 'save' ? save(path) : await load(path, job)).map(shortenedName).sort();
  return lost.length <= MAX_LOST ? lost : [...lost.slice(0, MAX_LOST - 1), `... and ${lost.length - MAX_LOST + 1} more`];
}

module.exports = { handle };
