// Turns whatever a cell threw into the reply's `error`, whose traceback has only the cells' and their modules' frames.
'use strict';

const { inspect, types } = require('node:util');
const { builtins, sources } = require('./runtime.js');

const { Error, String } = builtins;
const MAX_CAUSES = 8;

const isError = (thrown) => types.isNativeError(thrown) || thrown instanceof Error;
const lineOf = (filename, number) => sources.get(filename)?.split(/\r\n|[\n\r\u2028\u2029]/)[number - 1] ?? '';

// Rewriting moves columns, so a cell's frame shows its line instead.
function tidyFrame(frame) {
  if (!/^\s+at /.test(frame)) return [frame];
  if (frame.includes(__dirname) || frame.includes('[cell].js') || /[( ]node:/.test(frame)) return [];
  const place = /(<\w+ \d+>):(\d+):\d+/.exec(frame);
  if (!place) return [frame];
  return [frame.replace(place[0], `${place[1]}:${place[2]}`), `      ${lineOf(place[1], place[2]).trim()}`];
}

function traceOf(thrown, causes) {
  if (!isError(thrown)) return `Uncaught ${inspect(thrown)}\n`;
  const trace = `${String(thrown.stack ?? thrown).split('\n').flatMap(tidyFrame).join('\n')}\n`;
  return thrown.cause === undefined || !causes ? trace : `${trace}Caused by: ${traceOf(thrown.cause, causes - 1)}`;
}

function describe(thrown, filename) {
  try {
    if (!isError(thrown)) {
      const message = typeof thrown === 'string' ? thrown : inspect(thrown);
      return { name: 'Error', message, traceback: traceOf(thrown, 0) };
    }
    const name = String(thrown.name === 'Error' ? thrown.constructor?.name || 'Error' : thrown.name);
    const message = String(thrown.message);
    if (thrown.raisedAt === undefined) return { name, message, traceback: traceOf(thrown, MAX_CAUSES) };
    const { line, column } = thrown.loc; // From the parser.
    const pointer = `${lineOf(filename, line)}\n${' '.repeat(column)}^`;
    return { name, message, traceback: `${filename}:${line}\n${pointer}\n${name}: ${message}\n` };
  } catch {
    return { name: 'Error', message: 'the code threw something that cannot be read', traceback: '' };
  }
}

module.exports = { describe };
