// Turning a file into a picture that any model's worker can read.

import { h } from "../kit/dom.js";

const LONGEST_SIDE = 2048; // vision models see less, and every later request carries the picture again
const LARGEST_UNCHANGED_BYTES = 1 << 20;

function dataUrlOf(blob) {
  const reader = new FileReader();
  reader.readAsDataURL(blob);
  return new Promise((resolve, reject) => {
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
  });
}

function redrawn(bitmap, scale) {
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = h("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height); // what was transparent would be black in a JPEG
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

export async function readPicture(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read. Use a PNG, JPEG, WebP or GIF.`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const isFit = scale === 1 && file.size <= LARGEST_UNCHANGED_BYTES && /^image\/(png|jpeg)$/.test(file.type);
  const url = isFit ? await dataUrlOf(file) : redrawn(bitmap, scale);
  bitmap.close();
  return { name: file.name, url };
}
