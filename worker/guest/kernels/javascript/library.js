// Built-ins and imported objects exist in a fresh kernel too. A checkpoint therefore saves the path by which each is
// reached, and not its contents; this file finds and follows those paths.
'use strict';

const { isBuiltin } = require('node:module');
const { builtins, imported, runtime } = require('./runtime.js');

const { Map, Object, Reflect, TypeError } = builtins;
const { getPrototypeOf } = Object;
const roots = {
  ...builtins,
  Buffer: require('node:buffer').Buffer,
  process: require('node:process'),
  '%async': getPrototypeOf(async () => {}),
  '%generator': getPrototypeOf(function* () {}),
  '%asyncGenerator': getPrototypeOf(async function* () {}),
};

const hasIdentity = (value) => Object(value) === value || typeof value === 'symbol';

function membersOf(owner, callsGetters) {
  return Object.getOwnPropertyNames(owner).flatMap((key) => {
    try {
      const { value, get, enumerable } = Reflect.getOwnPropertyDescriptor(owner, key);
      return [[key, get && enumerable && callsGetters ? owner[key] : value]];
    } catch {
      return [];
    }
  });
}

// Breadth first, so that each object gets its shortest path.
function explore(ways, root, origin, accepts) {
  let level = [[root, []]];
  for (let depth = 0; depth <= 3; depth++) {
    const next = [];
    for (const [value, keys] of level) {
      if (!hasIdentity(value) || ways.has(value)) continue;
      if (accepts(value, keys)) ways.set(value, { ...origin, keys });
      if (typeof value === 'symbol' || value === globalThis || depth === 3 || keys.at(-1) === 'cache') continue;
      if (!ways.has(value) && depth > 0) continue;
      for (const [key, member] of membersOf(value, depth === 0)) next.push([member, [...keys, key]]);
    }
    level = next;
  }
}

// Maps each built-in or imported object to the path that reaches it. Data in a user's module may have changed, so it is
// left out here and saved by value.
function waysToLibrary() {
  const ways = new Map();
  const isCode = (value, keys) => typeof value === 'function' || ['prototype', 'default'].includes(keys.at(-1));
  explore(ways, roots, { how: 'global' }, (value, keys) => keys.length <= 1 || typeof value === 'symbol' || isCode(value, keys) || keys[1] === 'env');
  for (const { how, name, options, exported } of imported.values()) {
    if (name.endsWith('.json')) continue;
    explore(ways, exported, { how, name, options }, (value, keys) => isBuiltin(name) || !keys.length || isCode(value, keys));
  }
  return ways;
}

async function follow({ how, name, options, keys }) {
  const root = how === 'import' ? await runtime.import(name, options) : how === 'require' ? roots.require(name) : roots;
  const found = keys.reduce((owner, key) => owner[key], root);
  if (!hasIdentity(found)) throw new TypeError(`${keys.join('.')} is gone`);
  return [found]; // In an array, so that `await` does not unwrap a value that has a `then`.
}

module.exports = { follow, hasIdentity, waysToLibrary };
