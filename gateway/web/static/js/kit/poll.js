/** Calls `ask` again and again, but not while the tab is hidden. Returns a function that calls it at once. */
export function poll(ask, milliseconds) {
  let timer, running;
  let isWantedAgain = false;

  async function run() {
    try {
      do {
        isWantedAgain = false;
        await ask();
      } while (isWantedAgain);
    } finally {
      running = null;
      timer = setTimeout(() => document.hidden || now(), milliseconds());
    }
  }

  // One at a time, so that an old answer never overwrites a newer one.
  function now() {
    clearTimeout(timer);
    if (running) isWantedAgain = true;
    return (running ??= run());
  }

  document.addEventListener("visibilitychange", () => document.hidden || now());
  return now;
}
