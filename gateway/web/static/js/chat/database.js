// The conversations on disk. IndexedDB, because pictures would soon fill localStorage.

const FORMAT = 1;
const TABLE = "conversations";

let database = null;

export function openDatabase() {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("muster", FORMAT);
    opening.onupgradeneeded = () => opening.result.createObjectStore(TABLE, { keyPath: "id" });
    opening.onerror = () => reject(opening.error);
    opening.onsuccess = () => {
      database = opening.result;
      database.onversionchange = () => database.close(); // a newer release, in another tab, waits for this
      resolve();
    };
  });
}

/** The work is begun before this returns, so it is done even if the page is closing. */
function transact(mode, work) {
  return new Promise((resolve, reject) => {
    const transaction = database.transaction(TABLE, mode);
    const request = work(transaction.objectStore(TABLE));
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
    transaction.commit();
  });
}

export const readAll = () => transact("readonly", (table) => table.getAll());
export const read = (id) => transact("readonly", (table) => table.get(id));
export const write = (conversation) => transact("readwrite", (table) => table.put(conversation));
export const erase = (id) => transact("readwrite", (table) => table.delete(id));
