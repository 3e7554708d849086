// Values as a table of nodes, and back. V8's own serializer would drop prototypes and accessors without a word.
//
// A node has a `kind` and what making it `needs`; then its `prototype`, `properties` and `items`. In these, a
// primitive stands for itself and [n] for the nth node.
'use strict';

const { types } = require('node:util');
const { recipeFor, textOf } = require('./definitions.js');
const { follow, hasIdentity, waysToLibrary } = require('./library.js');
const { builtins, remember, runScript, runtime } = require('./runtime.js');

const { Array, Date, Error, Map, Object, Reflect, RegExp, Set, Symbol, Uint8Array } = builtins;
const { Buffer } = require('node:buffer');

const VIEWS = /^(DataView|(Big)?(Int|Uint|Float)\d+(Clamped)?Array)$/;
// The built-in classes whose whole state fits in a node. Any other may have internal state that cannot be read.
const UNDERSTOOD = /^(Object|Array|Map|Set|Date|RegExp|ArrayBuffer|Buffer|\w*Error)$/;
const [WRITABLE, ENUMERABLE, CONFIGURABLE, ACCESSOR] = [1, 2, 4, 8];
const SLOTS = ['value', 'get', 'set'];

class Encoder {
  nodes = [];
  #values = [];
  #numbers = new Map();
  #ways = waysToLibrary();
  #parts = new Map(); // What a class brings with it: its prototype and its methods.
  #private = new Set();
  #recipes = new Map();

  // Throws, and leaves the table as it was, if the value holds something that cannot be saved.
  add(value) {
    const first = this.nodes.length;
    try {
      const reference = this.#refer(value);
      for (let number = first; number < this.nodes.length; number++) this.#fill(this.nodes[number], this.#values[number]);
      return reference;
    } catch (error) {
      for (const dropped of this.#values.splice(first)) this.#numbers.delete(dropped);
      this.nodes.length = first;
      throw error;
    }
  }

  #refer(value) {
    if (!hasIdentity(value)) return value;
    if (!this.#numbers.has(value)) {
      const node = this.#shell(value);
      this.#numbers.set(value, this.nodes.length);
      this.nodes.push(node);
      this.#values.push(value);
    }
    return [this.#numbers.get(value)];
  }

  #shell(value) {
    if (this.#ways.has(value)) return { kind: 'library', way: this.#ways.get(value) };
    if (typeof value === 'symbol') return { kind: 'symbol', text: value.description, isShared: Symbol.keyFor(value) !== undefined };
    if (types.isProxy(value) || types.isModuleNamespaceObject(value) || types.isExternal(value)) throw new Error('opaque');
    const maker = Reflect.getOwnPropertyDescriptor(value, 'constructor')?.value;
    if (typeof maker === 'function' && maker.prototype === value && !this.#parts.has(value)) this.#refer(maker);
    if (this.#parts.has(value)) {
      const { owner, key, ...place } = this.#parts.get(value);
      return { kind: 'part', needs: [this.#refer(owner), this.#refer(key)], ...place };
    }
    if (typeof value === 'function') return this.#definition(value);
    this.#checkAncestry(value);
    if (Array.isArray(value)) return { kind: 'array' };
    if (types.isMap(value)) return { kind: 'map' };
    if (types.isSet(value)) return { kind: 'set' };
    if (types.isDate(value)) return { kind: 'date', ms: Date.prototype.getTime.call(value) };
    if (types.isRegExp(value)) return { kind: 'regexp', source: value.source, flags: value.flags };
    if (types.isNativeError(value)) return { kind: 'error' };
    if (types.isArrayBuffer(value) && !value.resizable) return { kind: 'bytes', bytes: new Uint8Array(value) };
    if (types.isArrayBufferView(value)) return this.#view(value);
    if (types.isAnyArrayBuffer(value)) throw new Error('opaque');
    return { kind: 'object' };
  }

  #view(view) {
    // A small Buffer is a slice of a pool, whose other bytes are not the cell's.
    if (Buffer.isBuffer(view) && view.buffer.byteLength === Buffer.poolSize) return { kind: 'buffer', bytes: new Uint8Array(view) };
    const type = types.isDataView(view) ? 'DataView' : view[Symbol.toStringTag];
    return { kind: 'view', needs: [this.#refer(view.buffer)], type, at: view.byteOffset, length: view.length ?? view.byteLength };
  }

  #checkAncestry(value) {
    let ancestor = Reflect.getPrototypeOf(value);
    for (; ancestor && !this.#ways.has(ancestor); ancestor = Reflect.getPrototypeOf(ancestor)) {
      this.#refer(ancestor);
      if (this.#private.has(ancestor)) throw new Error('private fields');
    }
    if (!ancestor) return;
    const { how, keys } = this.#ways.get(ancestor);
    const isGenerators = keys[0]?.startsWith('%') && !types.isGeneratorObject(value);
    if (how !== 'global' || !(UNDERSTOOD.test(keys[0]) || VIEWS.test(keys[0]) || isGenerators)) throw new Error('opaque');
  }

  #definition(definition) {
    const text = textOf(definition);
    if (!this.#recipes.has(text)) this.#recipes.set(text, recipeFor(definition));
    const recipe = this.#recipes.get(text);
    if (!recipe) throw new Error('a closure, or not from a cell');
    const { kind, source } = recipe;
    if (kind !== 'class') return { kind, source };
    if (recipe.hasPrivate) this.#private.add(definition.prototype);
    this.#parts.set(definition.prototype, { owner: definition, key: 'prototype', isStatic: true, slot: 'value' });
    for (const holder of [definition, definition.prototype]) {
      for (const key of Reflect.ownKeys(holder)) {
        const descriptor = Reflect.getOwnPropertyDescriptor(holder, key);
        for (const slot of SLOTS) {
          const method = descriptor[slot];
          if (typeof method !== 'function' || !recipe.methods.has(textOf(method)) || this.#parts.has(method)) continue;
          this.#parts.set(method, { owner: definition, key, isStatic: holder === definition, slot });
        }
      }
    }
    return { kind, source, needs: [this.#refer(Reflect.getPrototypeOf(definition))] };
  }

  #fill(node, value) {
    if (node.kind === 'library' || node.kind === 'symbol') return;
    node.prototype = this.#refer(Reflect.getPrototypeOf(value));
    if (!Reflect.isExtensible(value)) node.isClosed = true;
    if (node.kind === 'map') node.items = [...Map.prototype.entries.call(value)].flat().map((item) => this.#refer(item));
    if (node.kind === 'set') node.items = [...Set.prototype.values.call(value)].map((item) => this.#refer(item));
    let keys = types.isTypedArray(value) ? [] : Reflect.ownKeys(value);
    if (node.kind === 'array' && !node.isClosed && keys[value.length] === 'length') {
      node.items = Array.from({ length: value.length }, (_, index) => this.#refer(value[index]));
      keys = keys.slice(value.length + 1);
    }
    node.properties = [];
    for (const key of keys) {
      if (typeof value === 'function' && (key === 'arguments' || key === 'caller')) continue;
      let descriptor = Reflect.getOwnPropertyDescriptor(value, key);
      if (node.kind === 'error' && key === 'stack') descriptor = { value: value.stack, writable: true, configurable: true };
      const { writable, enumerable, configurable, get, set } = descriptor;
      const flags = (writable ? WRITABLE : 0) | (enumerable ? ENUMERABLE : 0) | (configurable ? CONFIGURABLE : 0);
      if ('value' in descriptor) node.properties.push(this.#refer(key), flags, this.#refer(descriptor.value));
      else node.properties.push(this.#refer(key), flags | ACCESSOR, this.#refer(get), this.#refer(set));
    }
  }
}

const evaluate = ({ source }) => runScript(source, remember(source, 'restored'));

const MAKERS = {
  object: () => ({}),
  array: () => [],
  map: () => new Map(),
  set: () => new Set(),
  error: () => new Error(),
  date: ({ ms }) => new Date(ms),
  regexp: ({ source, flags }) => new RegExp(source, flags),
  symbol: ({ text, isShared }) => (isShared ? Symbol.for(text) : Symbol(text)),
  bytes: ({ bytes }) => new Uint8Array(bytes).buffer,
  buffer: ({ bytes }) => Buffer.from(bytes),
  view: ({ type, at, length }, buffer) => new builtins[type](buffer, at, length),
  function: evaluate,
  method(node) {
    const holder = evaluate(node);
    const { value, get, set } = Reflect.getOwnPropertyDescriptor(holder, Reflect.ownKeys(holder)[0]);
    return value ?? get ?? set;
  },
  class(node, parent) {
    runtime.parent = parent.prototype ? parent : null;
    return evaluate(node);
  },
  part: ({ isStatic, slot }, owner, key) => Reflect.getOwnPropertyDescriptor(isStatic ? owner : owner.prototype, key)[slot],
};

function fill(value, { kind, prototype, items = [], properties, isClosed }, resolve) {
  if (kind === 'array') for (const item of items) value.push(resolve(item));
  if (kind === 'set') for (const item of items) value.add(resolve(item));
  if (kind === 'map') for (let at = 0; at < items.length; at += 2) value.set(resolve(items[at]), resolve(items[at + 1]));
  Object.setPrototypeOf(value, resolve(prototype));
  for (let at = 0; at < properties.length; ) {
    const next = () => resolve(properties[at++]);
    const [key, flags] = [next(), next()];
    const access = flags & ACCESSOR ? { get: next(), set: next() } : { value: next(), writable: !!(flags & WRITABLE) };
    Object.defineProperty(value, key, { ...access, enumerable: !!(flags & ENUMERABLE), configurable: !!(flags & CONFIGURABLE) });
  }
  if (isClosed) Object.preventExtensions(value);
}

function spread(broken, nodes) {
  const holders = nodes.map(() => []);
  nodes.forEach(({ needs = [], prototype, items = [], properties = [] }, number) => {
    for (const part of [needs, [prototype], items, properties]) {
      for (const reference of part) if (Array.isArray(reference)) holders[reference[0]].push(number);
    }
  });
  for (const number of broken) for (const holder of holders[number]) broken.add(holder);
}

// Rebuilds the values. `isBroken` says whether a reference leads to something that could not be rebuilt, such as a
// module that is gone.
async function decode(nodes) {
  const [values, broken] = [[], new Set()];
  const resolve = (reference) => (Array.isArray(reference) ? values[reference[0]] : reference);
  for (const [number, node] of nodes.entries()) {
    try {
      // A node's needs come before it.
      if (node.kind === 'library') [values[number]] = await follow(node.way);
      else values[number] = MAKERS[node.kind](node, ...(node.needs ?? []).map(resolve));
    } catch {
      broken.add(number);
    }
  }
  for (const [number, node] of nodes.entries()) {
    try {
      if (node.properties) fill(values[number], node, resolve);
    } catch {
      broken.add(number);
    }
  }
  if (broken.size) spread(broken, nodes);
  return { resolve, isBroken: (reference) => Array.isArray(reference) && broken.has(reference[0]) };
}

module.exports = { Encoder, decode };
