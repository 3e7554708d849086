// Decides whether a function or class can be made again from its text: only if it uses no variable of a closure.
'use strict';

const { RUNTIME, childrenOf, namesIn, parseScript } = require('./rewrite.js');
const { builtins, scripts } = require('./runtime.js');

const { Function, Map, Set } = builtins;
const { toString } = Function.prototype;
const trees = new Map();

const textOf = (definition) => toString.call(definition);
const isFunction = (node) => node.type.includes('Function');
const isClass = (node) => node.type === 'ClassDeclaration' || node.type === 'ClassExpression';
const isMethod = (node) => node.type === 'Property' && (node.method || node.kind !== 'init');
const isStrict = (node) => isClass(node) || (node.body?.body ?? node.body)?.[0]?.directive === 'use strict';
const isWellKnown = (key) => key.type === 'Literal' || key.object?.name === 'Symbol';
const hasOddKey = (member) => member.computed && !isWellKnown(member.key);

function* descendants(node, enters = () => true) {
  for (const child of childrenOf(node)) {
    if (child.type === 'Identifier' && !node.computed && !node.shorthand && [node.key, node.property].includes(child)) {
      continue;
    }
    yield child;
    if (enters(child)) yield* descendants(child, enters);
  }
}

// May return too many names. That can keep a function out of the checkpoint, but never restores a function wrongly.
function namesBoundBy(scope) {
  if (scope.type === 'Program') return [];
  const inner = isFunction(scope) ? [...descendants(scope, (node) => !isFunction(node))] : [];
  const hoisted = inner.filter((node) => node.kind === 'var' || node.type === 'FunctionDeclaration');
  const direct = [...childrenOf(scope), ...(scope.cases ?? []).flatMap(childrenOf)];
  const declarations = direct.filter((node) => node.type.endsWith('Declaration'));
  const own = isFunction(scope) || isClass(scope) ? [scope.id, ...(scope.params ?? [])] : [scope.param];
  return [...hoisted, ...declarations, ...own].flatMap(namesIn);
}

function usesItsSurroundings(node, ancestors) {
  const bound = new Set(ancestors.flatMap(namesBoundBy));
  for (const name of [node.id, ...((node.value ?? node).params ?? [])].flatMap(namesIn)) bound.delete(name);
  const inside = [...descendants(node)];
  if (inside.some((one) => one.type === 'Identifier' && (bound.has(one.name) || one.name === 'eval'))) return true;
  if (isClass(node)) return ancestors.some(isClass);
  if (inside.some((one) => one.type === 'Super' || one.type === 'PrivateIdentifier')) return true;
  // The outermost function is the cell itself, whose `this` is the global object.
  const owners = ancestors.filter((one) => one.type === 'FunctionDeclaration' || isClass(one) || one.type === 'FunctionExpression');
  const hasOwner = owners.some((one) => one.start !== 1 || one.type !== 'FunctionExpression' || !one.async);
  const isLexical = (one) => one.type === 'ThisExpression' || one.type === 'MetaProperty' || one.name === 'arguments';
  return node.type === 'ArrowFunctionExpression' && hasOwner && inside.some(isLexical);
}

// Recreating a class must run none of its code. So its `extends` expression is replaced by the saved parent, and its
// static initializers by null. The static values are restored afterwards.
function classRecipe(node, script) {
  const members = node.body.body;
  const isPrivate = (member) => member.key?.type === 'PrivateIdentifier';
  if (members.some((one) => one.type === 'StaticBlock' || hasOddKey(one) || (one.static && isPrivate(one)))) return null;
  let [text, from] = ['', node.start];
  const replace = ({ start, end }, by) => ([text, from] = [text + script.slice(from, start) + by, end]);
  if (node.superClass) replace(node.superClass, `${RUNTIME}.parent`);
  for (const one of members) if (one.static && one.type === 'PropertyDefinition' && one.value) replace(one.value, 'null');
  const methods = members.filter((one) => one.type === 'MethodDefinition');
  return {
    kind: 'class',
    source: `(${text}${script.slice(from, node.end)})`,
    methods: new Set(methods.map((one) => script.slice(one.start, one.end).replace(one.static ? /^static\s*/ : '', ''))),
    hasPrivate: members.some(isPrivate),
  };
}

function recipeAt(script, start, end) {
  if (!trees.has(script)) trees.set(script, parseScript(script));
  const ancestors = [];
  let node = trees.get(script);
  while (node && !(node.start === start && node.end === end && (isFunction(node) || isClass(node) || isMethod(node)))) {
    ancestors.push(node);
    node = childrenOf(node).find((child) => child.start <= start && end <= child.end);
  }
  if (!node) return undefined;
  if (usesItsSurroundings(node, ancestors) || hasOddKey(node)) return null;
  if (isClass(node)) return classRecipe(node, script);
  const [strict, text] = [ancestors.some(isStrict) ? "'use strict';" : '', script.slice(start, end)];
  return isMethod(node) ? { kind: 'method', source: `${strict}({${text}})` } : { kind: 'function', source: `${strict}(${text})` };
}

// Returns how to recreate a function or class. Null unless some cell contains its text, and no occurrence of that text
// uses a closure.
function recipeFor(definition) {
  const text = textOf(definition);
  let recipe = null;
  for (const script of scripts) {
    for (let at = script.indexOf(text); at >= 0; at = script.indexOf(text, at + 1)) {
      const found = recipeAt(script, at, at + text.length);
      if (found === null) return null;
      recipe = found ?? recipe;
    }
  }
  return recipe;
}

module.exports = { recipeFor, textOf };
