/** Not `crypto.randomUUID`, which a page on plain HTTP does not get. */
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
