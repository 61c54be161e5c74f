// Text search. Every rule prefers an extra match to a missed one, because a missing row reads as
// "not affected".

const SYNONYMS = new Map(Object.entries({
  bfloat16: ["bf16", "half"],
  float16: ["fp16", "f16", "half"],
  float32: ["fp32", "f32", "single"],
  float64: ["fp64", "f64", "double"],
  torch: ["pytorch"],
  paddle: ["paddlepaddle"],
  cuda: ["gpu"],
  infinite: ["infinity"],
  inf: ["infinite", "infinity"],
}));
const STOP_WORDS = new Set("a an and at for in is loss losses of on or the to vs with".split(" "));

function normalizeText(text) {
  return text.normalize("NFKC").toLowerCase()
    .replaceAll("γ", " gamma ").replaceAll("α", " alpha ").replaceAll("β", " beta ")
    .replace(/(\d),(?=\d{3}\b)/g, "$1")  // 200,000
    .replace(/(\d)\s*[x×*]\s*(?=\d)/g, "$1x")  // 256 × 1000
    .replace(/(^|[^\p{L}\p{N}])\.(?=\d)/gu, "$1 0.")  // .5
    .replace(/\b(b?float|bf|fp)[ -](?=16|32|64)/g, "$1")  // float 16
    .replace(/\b(one|single)[ -](?=thread)/g, "1 ")
    .replace(/(\d)[ -]thread(s|ed)?\b/g, "$1thread");
}

function splitTokens(text) {
  return text.match(/\d+\.\d+|[\p{L}\p{N}]+/gu) ?? [];
}

/** Return the tokens of `text`, their synonyms, joined compounds and the sizes of each shape. */
function buildIndex(text) {
  const normalized = normalizeText(text);
  const tokens = splitTokens(normalized);
  const compounds = normalized.match(/\p{L}+([-_]\p{L}+)+/gu) ?? [];
  return [...new Set([
    ...tokens,
    ...tokens.flatMap(token => SYNONYMS.get(token) ?? []),
    ...tokens.flatMap(token => /^\d+x/.test(token) ? token.split("x") : []),
    ...compounds.map(compound => compound.replace(/[-_]/g, "")),
  ])];
}

function parseQuery(query) {
  return splitTokens(normalizeText(query)).filter(term => !STOP_WORDS.has(term));
}

/**
 * A term matches a prefix of a token. An alphabetic term of four or more letters also matches in
 * the singular and inside a token: "focal" finds "varifocal", but "float16" does not find "bfloat16".
 */
function matchesTerm(index, term) {
  if (!/^\p{L}{4,}$/u.test(term)) return index.some(token => token.startsWith(term));
  const singular = term.replace(/s$/, "");
  return index.some(token => token.includes(singular));
}
