// Conversations, in IndexedDB, since pictures would soon fill localStorage.

const STORE = "chats";
let opened;

function database() {
  opened ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("jmodels", 1);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "id" });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  return opened;
}

async function transact(mode, act) {
  const transaction = (await database()).transaction(STORE, mode);
  const request = act(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const allChats = () => transact("readonly", (store) => store.getAll());
export const findChat = (id) => transact("readonly", (store) => store.get(id));
export const saveChat = (chat) => transact("readwrite", (store) => store.put(chat));
export const removeChat = (id) => transact("readwrite", (store) => store.delete(id));
