// Finds and makes elements. A string always becomes text, never markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  // Not spread, since a call takes only so many arguments.
  for (const child of children) node.append(child);
  return node;
}
