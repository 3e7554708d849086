// Encodes values and tool arguments as JSON, if they are plain data. JSON.stringify() would pass off NaN as null and a Map as {}.
'use strict';

const { Array, BigInt, Error, Number, Object } = globalThis;
const { stringify } = JSON;
const { byteLength } = Buffer;
const MAX_DEPTH = 64;
const LONE_SURROGATE = /\p{Surrogate}/gu;

class NotPlain extends Error {}
class TooLarge extends NotPlain {}

const wellFormed = (text) => text.replace(LONE_SURROGATE, '\ufffd');

function encodeScalar(item) {
  switch (typeof item) {
    case 'undefined':
      return 'null';
    case 'boolean':
      return `${item}`;
    case 'number':
      if (!Number.isFinite(item)) throw new NotPlain(`the number ${item}`);
      return Number.isInteger(item) && !Number.isSafeInteger(item) ? item.toExponential() : `${item}`;
    case 'bigint':
      if (BigInt.asIntN(64, item) !== item) throw new NotPlain('an integer beyond 64 bits');
      return `${item}`;
    case 'string':
      if (item.search(LONE_SURROGATE) >= 0) throw new NotPlain('a string with a lone surrogate');
      return stringify(item);
    default:
      if (item === null) return 'null';
      throw new NotPlain(`a ${typeof item}`);
  }
}

// As in JSON, an undefined member of an object is left out, and one of an array is null.
function encode(value, maxBytes) {
  let room = maxBytes;
  function write(item, depth) {
    if (typeof item !== 'object' || item === null) {
      const text = encodeScalar(item);
      room -= byteLength(text) + 1;
      if (room < 0) throw new TooLarge(`more than ${maxBytes} bytes of JSON`);
      return text;
    }
    if (depth >= MAX_DEPTH) throw new NotPlain(`a cycle, or more than ${MAX_DEPTH} levels`);
    if ((room -= 2) < 0) throw new TooLarge(`more than ${maxBytes} bytes of JSON`);
    if (Array.isArray(item)) return `[${Array.from(item, (member) => write(member, depth + 1))}]`;
    const prototype = Object.getPrototypeOf(item);
    if (prototype && prototype !== Object.prototype) throw new NotPlain(`a ${item.constructor?.name} object`);
    const members = Object.entries(item).filter(([, member]) => member !== undefined);
    if (members.some(([key]) => key.includes('\0'))) throw new NotPlain('a key with a NUL');
    return `{${members.map(([key, member]) => `${write(key, depth)}:${write(member, depth + 1)}`)}}`;
  }
  return write(value, 0);
}

// Each gives well-formed text, with a mark if it had to be cut.
const shortenedName = (name) => wellFormed(name.length <= 200 ? name : `${name.slice(0, 197)}...`);
const shortened = (text, most) =>
  wellFormed(text.length <= most ? text : `${text.slice(0, most)}... [${text.length - most} more characters]`);

module.exports = { shortened, shortenedName, NotPlain, TooLarge, encode, wellFormed };
