const REST_FOR_EACH_MILLISECOND = 4;

/**
 * Returns a function that asks for `draw` to run in a coming frame. After a costly drawing it rests in proportion, so
 * however fast tokens come and however slow the device, most of the time is left for typing and scrolling.
 */
export function paced(draw) {
  let isAsked = false;
  let restsUntil = 0;

  function onFrame() {
    const start = performance.now();
    if (start < restsUntil) return requestAnimationFrame(onFrame);
    isAsked = false;
    draw();
    const end = performance.now();
    restsUntil = end + (end - start) * REST_FOR_EACH_MILLISECOND;
  }

  return () => {
    if (!isAsked) requestAnimationFrame(onFrame);
    isAsked = true;
  };
}
