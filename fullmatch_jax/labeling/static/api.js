// Talks to the server. Changes go one at a time, in the order in which they were made.

const POLL_MILLISECONDS = 250;
const GONE = "The server does not answer. Run fullmatch label again, and open the link that it prints. Every label that was shown as saved is in the file.";
const STALE = "This link is from an earlier start. Open the one that fullmatch label printed last.";

let latest = Promise.resolve();
let listener = () => {};

async function request(path, options) {
  let response, body;
  try {
    response = await fetch(path, options);
    body = response.ok || response.status === 409 ? await response.json() : null;
  } catch {
    listener({offline: GONE});
    throw new Error("The server does not answer.");
  }
  if (!body) {
    if (response.status === 403) listener({offline: STALE});
    throw new Error(await response.text());
  }
  listener({state: body.state, offline: ""});
  if (body.error) throw new Error(body.error);
  return body;
}

/** Posts after all earlier posts. `body` may be a function, which is called only then. */
export function post(path, body = {}) {
  const headers = {"Content-Type": "application/json"};
  const send = () => request(path, {
    method: "POST", headers, body: JSON.stringify(body instanceof Function ? body() : body),
  });
  return (latest = latest.then(send, send));
}

/** Calls `onNews` with each state of the server, and with why there is none. */
export async function watch(onNews) {
  listener = onNews;
  for (;;) {
    await request("state").catch(() => {});
    await new Promise(resolve => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

export const imageAddress = (image, size) => `image/${size}/${image.id}`;
