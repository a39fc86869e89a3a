// A request as a curl command and as a Python program. Both read the key from the environment.

import { hasKey } from "./api.js";
import { copyOnClick, fromTemplate } from "./dom.js";

const KEY_VARIABLE = "JAXDIFF_API_KEY";

/** Returns the nodes that show the request in both ways. */
export function snippetsFor({ label, path, body }) {
  const url = new URL(path, document.baseURI);
  url.username = url.password = ""; // A proxy's, if the page's address has them.
  const snippets = { curl: asCurl(url.href, body), Python: asPython(url.href, body) };
  return Object.entries(snippets).map(([language, code]) => {
    const node = fromTemplate("snippet");
    node.querySelector("h2").textContent = label ? `${language} · ${label}` : language;
    node.querySelector("pre").textContent = code;
    copyOnClick(node.querySelector(".copy"), node.querySelector("pre"));
    return node;
  });
}

/** Within single quotes a shell expands nothing, and only a single quote needs care. */
function quoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

function asCurl(url, body) {
  const lines = [`curl ${quoted(url)}`, "-H 'Content-Type: application/json'"];
  if (hasKey()) lines.push(`-H "Authorization: Bearer $${KEY_VARIABLE}"`);
  lines.push(`-d ${quoted(JSON.stringify(body))}`);
  return lines.join(" \\\n  ");
}

/** A body has no true, false or null, so its JSON is a Python literal too. */
function asPython(url, body) {
  const authorization = `headers["Authorization"] = b"Bearer " + os.environ["${KEY_VARIABLE}"].encode()`;
  return [
    "import json",
    ...(hasKey() ? ["import os"] : []),
    "from urllib.request import Request, urlopen",
    "",
    `url = ${JSON.stringify(url)}`,
    `body = ${JSON.stringify(body, null, 4)}`,
    'headers = {"Content-Type": "application/json"}',
    ...(hasKey() ? [authorization] : []),
    "with urlopen(Request(url, json.dumps(body).encode(), headers)) as response:",
    '    print(json.load(response)["text"])',
  ].join("\n");
}
