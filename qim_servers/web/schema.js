// Reads as much of proto3 as qim.proto uses, so that the page holds no copy of the schema.

/** Returns `messages` (name to fields) and `enums` (name to numbers). Nested names have dots. */
export function parseSchema(source) {
  const tokens = source.replace(/\/\/.*/g, "").match(/"[^"]*"|[\w.]+|\S/g);
  const messages = new Map();
  const enums = new Map();
  let at = 0;

  /** The words before the next `;` or `{`, or null at the end of a block. */
  function statement() {
    const words = [];
    for (let token; (token = tokens[at++]) !== ";" && token !== "{"; words.push(token)) {
      if (token === "}" || token === undefined) return null;
    }
    return words;
  }

  function readEnum(name) {
    const numbers = new Map();
    for (let words; (words = statement()); ) numbers.set(words[0], Number(words[2]));
    enums.set(name, numbers);
  }

  function readBlock(scope, fields, inOneof) {
    for (let words; (words = statement()); ) {
      const [first, second] = words;
      const inner = scope ? `${scope}.${second}` : second;
      if (first === "enum") {
        readEnum(inner);
      } else if (first === "message") {
        messages.set(inner, readBlock(inner, [], false));
      } else if (first === "oneof") {
        readBlock(scope, fields, true);
      } else if (scope && first !== "reserved" && first !== "option") {
        const [type, name, , number] = words.slice(words.indexOf("=") - 2);
        const optional = inOneof || first === "optional";
        const repeated = first === "repeated";
        fields.push({ name, type, number: Number(number), optional, repeated });
      }
    }
    return fields;
  }

  readBlock("", [], false);
  for (const [scope, fields] of messages) {
    for (const field of fields) {
      const nested = `${scope}.${field.type}`;
      if (enums.has(nested) || messages.has(nested)) field.type = nested;
    }
  }
  return { messages, enums };
}
