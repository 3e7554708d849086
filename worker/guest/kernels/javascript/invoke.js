// The `invoke` op: loads a job's code as a fresh module, and calls its handler as AWS Lambda does.
'use strict';

const { runInThisContext } = require('node:vm');
const { rewriteModule } = require('./rewrite.js');
const { builtins, remember } = require('./runtime.js');

const { Date, Math, Object, Promise } = builtins;

function contextOf({ id, timeout_ms: timeoutMs, context }, options) {
  const deadlineMs = Date.now() + timeoutMs;
  const overrides = Object.entries(context ?? {});
  const camelCase = (name) => name.replace(/_in_mb$/, 'InMB').replace(/_([a-z])/g, (_, letter) => letter.toUpperCase());
  return {
    functionName: 'sandfleet',
    functionVersion: '$LATEST',
    invokedFunctionArn: 'arn:aws:lambda:local:000000000000:function:sandfleet',
    memoryLimitInMB: `${options.memory_mb}`,
    awsRequestId: id,
    logGroupName: '/aws/lambda/sandfleet',
    logStreamName: id,
    identity: undefined,
    clientContext: undefined,
    callbackWaitsForEmptyEventLoop: true,
    ...Object.fromEntries([...overrides, ...overrides.map(([name, value]) => [camelCase(name), value])]),
    getRemainingTimeInMillis: () => Math.max(0, deadlineMs - Date.now()),
  };
}

// Calls `missing` with a message, and returns its result, if there is no such handler.
async function callHandler(job, options, missing) {
  const { request } = job;
  const context = contextOf(request, options);
  const module = { exports: {} };
  job.filename = remember(request.code, 'handler');
  const load = runInThisContext(rewriteModule(request.code), { filename: job.filename, displayErrors: false });
  const [names] = (await load(module.exports, module).call(module.exports)) ?? [{}];

  const wanted = request.handler ?? 'handler';
  const name = wanted.split('.').at(-1); // Lambda's own setting is `file.function`.
  const owner = [module.exports ?? {}, names].find((candidate) => Object.hasOwn(candidate, name));
  const handler = owner?.[name];
  if (typeof handler !== 'function') {
    const all = { ...names, ...module.exports };
    const others = Object.keys(all).filter((key) => typeof all[key] === 'function');
    const hint = others.length ? `; set \`handler\` to one of ${others.slice(0, 10).join(', ')}` : '';
    return missing(`the code defines no function named '${wanted}'${hint}`);
  }
  return new Promise((resolve, reject) => {
    const callback = (error, value) => (error === null || error === undefined ? resolve(value) : reject(error));
    const returned = handler(request.event ?? null, context, callback);
    if (typeof returned?.then === 'function') returned.then(resolve, reject);
    else if (handler.length < 3) resolve(returned);
  });
}

module.exports = { callHandler };
