// Values that views watch.

// The format's version is in each name, so a release never misreads or overwrites what another stored.
const PREFIX = "muster.v1.";

export class Store {
  #watchers = new Set();

  constructor(value) {
    this.value = value;
  }

  set(value) {
    this.value = value;
    this.notify();
  }

  notify() {
    for (const watcher of [...this.#watchers]) watcher(this.value);
  }

  watch(watcher) {
    this.#watchers.add(watcher);
  }
}

/** One that outlives a reload, and that the browser's other tabs share. Where storage is blocked, it does neither. */
export class Remembered extends Store {
  #name;

  constructor(name, fallback = null) {
    const read = () => {
      try {
        return JSON.parse(localStorage.getItem(PREFIX + name)) ?? fallback;
      } catch {
        return fallback;
      }
    };
    super(read());
    this.#name = PREFIX + name;
    addEventListener("storage", ({ key }) => {
      if (key === this.#name || key === null) super.set(read());
    });
  }

  set(value) {
    try {
      if (value === null) localStorage.removeItem(this.#name);
      else localStorage.setItem(this.#name, JSON.stringify(value));
    } catch {
      // It still holds for this tab.
    }
    super.set(value);
  }
}
