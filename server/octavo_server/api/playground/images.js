// The images that wait to be sent with the next message: pasted, dropped or chosen.

import { $, element } from "./dom.js";
import { showError } from "./server.js";

const IMAGE_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];

let waitingImages = []; // each has a name and a data: URL
let lastRead = Promise.resolve();

export function thumbnail({ name, url }) {
  return element("img", { src: url, alt: name, title: name, draggable: false });
}

/** Resolves once every file that was added has been read. */
export function imagesRead() {
  return lastRead;
}

export function takeImages() {
  const images = waitingImages;
  setImages([]);
  return images;
}

export function putBackImages(images) {
  setImages([...images, ...waitingImages]);
}

function setImages(images) {
  waitingImages = images;
  $("tray").replaceChildren(...images.map(trayItem));
}

function trayItem(image) {
  const button = element("button", { type: "button", ariaLabel: `Remove ${image.name}` }, ["×"]);
  button.addEventListener("click", () => {
    setImages(waitingImages.filter((each) => each !== image));
    showError(null);
    $("prompt").focus();
  });
  return element("li", {}, [thumbnail(image), button]);
}

async function readImage(file) {
  if (!IMAGE_TYPES.includes(file.type)) {
    throw new Error(`${file.name} is not a JPEG, PNG, WebP or GIF image.`);
  }
  return new Promise((resolve, reject) => {
    const [reader, decoded] = [new FileReader(), new Image()];
    reader.onload = () => (decoded.src = reader.result);
    decoded.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = decoded.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

function addFiles(files) {
  showError(null);
  // One after another, so that they keep their order.
  for (const file of files) {
    lastRead = lastRead
      .then(() => readImage(file))
      .then((image) => setImages([...waitingImages, image]), showError);
  }
  $("prompt").focus();
}

export function acceptImages() {
  $("files").accept = IMAGE_TYPES.join();
  $("choose").addEventListener("click", () => $("files").click());
  $("files").addEventListener("change", () => {
    addFiles($("files").files);
    $("files").value = ""; // or choosing the same file again would be no change
  });
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs put an image of the copied text beside the text itself.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    addFiles(files);
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // or the browser would leave the page to show the file
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") addFiles(event.dataTransfer.files);
    });
  }
}
