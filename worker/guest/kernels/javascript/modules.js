// Keeps Node's cache of modules true to each job: follows its NODE_PATH, and says when a loaded file has changed.
'use strict';

const { readFileSync, realpathSync, statSync } = require('node:fs');
const Module = require('node:module');
const { basename, resolve } = require('node:path');

const { Map, Object, RegExp } = globalThis;
const MAX_WATCHED = 1000;
const MAX_WATCHED_BYTES = 16 << 20;
const watched = new Map(); // By file name.
const setAside = new Map(); // What earlier jobs loaded through their NODE_PATH, by file name.

const versionOf = (status) => `${status.ino} ${status.ctimeMs} ${status.size}`;
const digestOf = (file) => require('node:crypto').createHash('sha256').update(readFileSync(file)).digest('hex');

// Called as a module loads.
function watch(file) {
  if (file.includes('/node_modules/') || file.startsWith('/usr/') || file.startsWith(`${__dirname}/`)) return;
  const status = statSync(file, { throwIfNoEntry: false });
  if (!status?.isFile() || status.size > MAX_WATCHED_BYTES) return;
  if (!watched.has(file) && watched.size >= MAX_WATCHED) return;
  const loaded = digestOf(file);
  watched.set(file, { version: versionOf(status), loaded, present: loaded, reported: loaded });
}

// An ES module loads only once.
function watchImport(file) {
  if (!watched.has(file)) watch(file);
}

function mentions(code, file) {
  const name = basename(file).replace(/\.\w+$/, '');
  return new RegExp(`(?<!\\w)${name.replace(/\W/g, '\\$&')}(?!\\w)`).test(code);
}

// Warns once for each change to a loaded file, and again after each cell that names the file.
function reportChanges(code, warn) {
  for (const [file, source] of watched) {
    try {
      const status = statSync(file);
      if (versionOf(status) !== source.version && status.isFile()) source.present = digestOf(file);
      source.version = versionOf(status);
    } catch {
      continue; // It is gone, so there is nothing to load.
    }
    if (source.present === source.loaded || setAside.has(file)) continue;
    if (source.present === source.reported && !mentions(code, file)) continue;
    source.reported = source.present;
    const cure = file in Module._cache ? 'delete its entry in require.cache' : 'reset the session with keep_files';
    warn(`${file} has changed since it was imported, and the old code is still in use. To load it again, ${cure}.\n`);
  }
}

function realFolder(folder) {
  try {
    return `${realpathSync(folder)}/`;
  } catch {
    return `${resolve(folder)}/`;
  }
}

// Call with the job's NODE_PATH in process.env. Returns a function to call once NODE_PATH has been restored.
function followNodePath(path) {
  const folders = path.split(':').filter(Boolean).map(realFolder);
  const isInside = (file) => folders.some((folder) => file.startsWith(folder));
  const earlier = { ...Module._cache };
  Module._initPaths();
  for (const [file, module] of setAside) {
    if (isInside(file) && setAside.delete(file)) Module._cache[file] ??= module;
  }
  return () => {
    Module._initPaths();
    // Take these modules out of the cache, or require() would still find them without the job's NODE_PATH.
    for (const file of Object.keys(Module._cache).filter((one) => isInside(one) && !earlier[one])) {
      setAside.set(file, Module._cache[file]);
      delete Module._cache[file];
    }
  };
}

function install() {
  const { load } = Module.prototype;
  Module.prototype.load = function watchedLoad(file) {
    setAside.delete(file);
    watch(file);
    return load.call(this, file);
  };
}

module.exports = { followNodePath, install, reportChanges, watchImport, watched };
