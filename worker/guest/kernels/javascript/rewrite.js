// Turns a cell into the body of an async function, line for line, so that stack traces still point into the cell.
'use strict';

// The parser of Node's own REPL, which --expose-internals lets us borrow.
const acorn = require('internal/deps/acorn/acorn/dist/acorn');

const { Array, JSON, Object, Reflect, SyntaxError } = globalThis;
const global = globalThis;
// The parser uses these globals, which a cell may have redefined. parseScript() restores them while it parses.
const BORROWED = ['Array', 'BigInt', 'Error', 'Object', 'RegExp', 'String', 'Symbol', 'SyntaxError']
  .concat('parseFloat', 'parseInt')
  .map((name) => [name, global[name]]);
const RUNTIME = '__sandfleet';
const GRAMMAR = {
  ecmaVersion: 'latest',
  allowAwaitOutsideFunction: true,
  allowHashBang: true,
  allowImportExportEverywhere: true,
  allowReturnOutsideFunction: true,
};

const blank = (text) => text.replace(/[^\n]/g, ' ');
const nameOf = (node) => node.name ?? node.value;

function parseScript(source) {
  const hidden = BORROWED.filter(([name, value]) => global[name] !== value);
  const own = hidden.map(([name]) => Reflect.getOwnPropertyDescriptor(global, name));
  for (const [name, value] of hidden) Reflect.defineProperty(global, name, { value, configurable: true });
  try {
    return acorn.parse(source, GRAMMAR);
  } finally {
    hidden.forEach(([name], index) => own[index] && Reflect.defineProperty(global, name, own[index]));
  }
}

function namesIn(pattern) {
  switch (pattern?.type) {
    case 'Identifier':
      return [pattern.name];
    case 'ObjectPattern':
      return pattern.properties.flatMap((property) => namesIn(property.value ?? property));
    case 'ArrayPattern':
      return pattern.elements.flatMap(namesIn);
    case 'VariableDeclaration':
      return pattern.declarations.flatMap(namesIn);
    default:
      return pattern ? namesIn(pattern.id ?? pattern.left ?? pattern.argument) : [];
  }
}

// In the order of the source.
function childrenOf(node) {
  const children = [];
  for (const key in node) {
    const member = node[key];
    if (Array.isArray(member)) for (const child of member) child?.type && children.push(child);
    else if (member?.type) children.push(member);
  }
  return children.sort((a, b) => a.start - b.start);
}

class Rewriter {
  // With `persist`, top-level declarations become assignments to globals, which a later cell may declare again.
  constructor(source, persist) {
    this.source = source;
    this.persist = persist;
    this.edits = [];
    this.declared = [];
    this.functions = [];
    this.exported = [];
    if (source.startsWith('#!')) this.replace(0, 2, '//');
  }

  replace(start, end, text) {
    this.edits.push({ start, end, text: text + this.source.slice(start, end).replace(/[^\n]/g, '') });
  }

  insert(at, text) {
    this.edits.push({ start: at, end: at, text });
  }

  render(from, to) {
    let text = '';
    for (const edit of this.edits) {
      if (edit.start < from || edit.end > to) continue;
      text += this.source.slice(from, edit.start) + edit.text;
      from = edit.end;
    }
    return text + this.source.slice(from, to);
  }

  // Edits must be made in the order of the source.
  visit(node, parent, inFunction) {
    if (node.type === 'AwaitExpression') {
      // If the job was stopped during this await, its code never resumes. The check adds no tick for a live job.
      this.insert(node.start, ` ${RUNTIME}.unbox(${RUNTIME}.boxIfLive(${RUNTIME}.job, `);
      this.visitChildren(node, inFunction);
      this.insert(node.end, `) ?? await ${RUNTIME}.never)`);
    } else if (node.type === 'ImportExpression') {
      this.replace(node.start, node.start + 'import'.length, `${RUNTIME}.import`);
      this.visitChildren(node, inFunction);
    } else if (node.type === 'MetaProperty' && node.meta.name === 'import') {
      this.replace(node.start, node.end, `${RUNTIME}.meta`);
    } else if (node.type === 'VariableDeclaration' && node.kind === 'var' && this.persist && !inFunction) {
      this.visitVariables(node, parent);
    } else {
      this.visitChildren(node, inFunction || node.type.includes('Function') || node.type === 'StaticBlock');
    }
  }

  visitChildren(node, inFunction) {
    for (const child of childrenOf(node)) this.visit(child, node, inFunction);
  }

  visitVariables(node, parent) {
    const names = namesIn(node);
    const isLoopTarget = parent?.left === node;
    this.declared.push(...names);
    this.replace(node.start, node.start + node.kind.length, isLoopTarget ? '' : 'void (');
    for (const declarator of node.declarations) {
      this.visitChildren(declarator, false);
      if (!declarator.init && node.kind === 'let') this.insert(declarator.end, ' = void 0');
    }
    if (isLoopTarget) return;
    const seal = node.kind === 'const' ? `, ${RUNTIME}.seal(${JSON.stringify(names)})` : '';
    const needsSemicolon = parent?.init !== node && this.source[node.end - 1] !== ';';
    this.insert(node.declarations.at(-1).end, `${seal})${needsSemicolon ? ';' : ''}`);
  }

  visitImport(node) {
    const attributes = /^\s*(with|assert)\s*(\{[^}]*\})/.exec(this.source.slice(node.source.end, node.end));
    const options = attributes ? `{ ${attributes[1]}: ${attributes[2].replaceAll('\n', ' ')} }` : 'void 0';
    const locals = node.specifiers.map((specifier) => specifier.local.name);
    const members = node.specifiers.map((specifier) =>
      specifier.imported ? nameOf(specifier.imported) : specifier.type === 'ImportDefaultSpecifier' ? 'default' : null,
    );
    const values = `await ${RUNTIME}.importMembers(${node.source.raw}, ${options}, ${JSON.stringify(members)})`;
    this.replace(node.start, node.end, `;${this.persist ? '' : 'const '}[${locals}] = ${values};`);
    this.declared.push(...locals);
  }

  visitExport(node) {
    const { declaration } = node;
    if (node.source) throw new SyntaxError('`export ... from` is not supported here; import first, then export');
    if (!declaration) {
      this.exported.push(...node.specifiers.map((one) => [nameOf(one.exported), one.local.name]));
      this.replace(node.start, node.end, ';');
    } else if (node.type === 'ExportDefaultDeclaration' && !(declaration.id && /Declaration/.test(declaration.type))) {
      const keywords = /export\s+default/y;
      keywords.lastIndex = node.start;
      this.replace(node.start, node.start + keywords.exec(this.source)[0].length, `;const ${RUNTIME}_default =`);
      this.visit(declaration, node, false);
      this.insert(node.end, ';');
      this.exported.push(['default', `${RUNTIME}_default`]);
    } else {
      const isDefault = node.type === 'ExportDefaultDeclaration';
      this.exported.push(...namesIn(declaration).map((name) => [isDefault ? 'default' : name, name]));
      this.replace(node.start, declaration.start, ';');
      this.visitStatement(declaration);
    }
  }

  visitStatement(node) {
    if (node.type === 'ImportDeclaration') {
      this.visitImport(node);
    } else if (node.type.startsWith('Export')) {
      this.visitExport(node);
    } else if (!this.persist) {
      if (node.type.endsWith('Declaration')) this.declared.push(...namesIn(node));
      this.visit(node, null, false);
    } else if (node.type === 'VariableDeclaration' && !node.kind.includes('using')) {
      this.visitVariables(node, null);
    } else if (node.type === 'ClassDeclaration') {
      this.declared.push(node.id.name);
      this.insert(node.start, `;${node.id.name} = `);
      this.visitChildren(node, false);
      this.insert(node.end, ';');
    } else if (node.type === 'FunctionDeclaration') {
      this.hoist(node);
    } else {
      this.visit(node, null, false);
    }
  }

  // Moves a function to a script of its own, where it is a true global: its callers see a later redefinition.
  hoist(node) {
    const inner = new Rewriter(this.source, true);
    inner.visit(node, null, false);
    this.functions.push({ start: node.start, end: node.end, text: inner.render(node.start, node.end) });
    this.declared.push(node.id.name);
    this.replace(node.start, node.end, ';');
  }

  renderFunctions() {
    let from = 0;
    const pieces = this.functions.map(({ start, end, text }) => {
      const gap = blank(this.source.slice(from, start));
      from = end;
      return gap + text;
    });
    return pieces.join('');
  }
}

function parse(source) {
  // As in the REPL, braces around a whole cell are an object if they can be.
  if (/^\s*\{/.test(source) && /\}\s*$/.test(source)) {
    try {
      return [`(${source})`, parseScript(`(${source})`).body];
    } catch {
      // Then they are a block.
    }
  }
  return [source, parseScript(source).body];
}

// `body` is the source of an async function that runs the cell; `functions`, if any, is a script to run before it.
function rewriteCell(code) {
  const [source, statements] = parse(code);
  const rewriter = new Rewriter(source, true);
  const last = statements.at(-1)?.type === 'ExpressionStatement' ? statements.pop() : null;
  for (const statement of statements) rewriter.visitStatement(statement);
  if (last) {
    // A promise at the end is awaited, unless the cell is only putting it in a variable.
    const isKept = last.expression.type === 'AssignmentExpression';
    rewriter.insert(last.start, `;return ${isKept ? `${RUNTIME}.unlessPromise` : ''}(`);
    rewriter.visit(last, null, false);
    rewriter.insert(last.end - (source[last.end - 1] === ';' ? 1 : 0), ')');
  }
  const strict = statements[0]?.directive === 'use strict' ? "'use strict';" : '';
  return {
    declared: rewriter.declared,
    functions: rewriter.functions.length ? strict + rewriter.renderFunctions() : null,
    body: `(async function () {${rewriter.render(0, source.length)}\n})`,
  };
}

// The source of a function of CommonJS's arguments, whose promise gives the ES exports and top-level names.
function rewriteModule(source) {
  const rewriter = new Rewriter(source, false);
  for (const statement of parseScript(source).body) rewriter.visitStatement(statement);
  const names = { ...Object.fromEntries(rewriter.declared.map((name) => [name, name])) };
  for (const [name, local] of rewriter.exported) names[name] = local;
  const members = Object.entries(names).map(([name, local]) => `${JSON.stringify(name)}: ${local}`);
  return `((exports, module) => async function () {${rewriter.render(0, source.length)}\n;return [{${members}}]})`;
}

module.exports = { RUNTIME, childrenOf, namesIn, parseScript, rewriteCell, rewriteModule };
