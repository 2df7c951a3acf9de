// The pictures that wait to be sent with the next message: pasted, dropped or chosen.

import { $, element } from "./dom.js";
import { showError } from "./server.js";

const PICTURE_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];

let waitingPictures = []; // each has a name and a data: URL
let lastRead = Promise.resolve();

export function thumbnail({ name, url }) {
  return element("img", { src: url, alt: name, title: name, draggable: false });
}

/** Resolves once every file that was added has been read. */
export function picturesRead() {
  return lastRead;
}

export function takePictures() {
  const pictures = waitingPictures;
  setPictures([]);
  return pictures;
}

export function putBackPictures(pictures) {
  setPictures([...pictures, ...waitingPictures]);
}

function setPictures(pictures) {
  waitingPictures = pictures;
  $("tray").replaceChildren(...pictures.map(trayItem));
}

function trayItem(picture) {
  const button = element("button", { type: "button", ariaLabel: `Remove ${picture.name}` }, ["×"]);
  button.addEventListener("click", () => {
    setPictures(waitingPictures.filter((each) => each !== picture));
    showError(null);
    $("prompt").focus();
  });
  return element("li", {}, [thumbnail(picture), button]);
}

async function readPicture(file) {
  if (!PICTURE_TYPES.includes(file.type)) {
    throw new Error(`${file.name} is not a JPEG, PNG, WebP or GIF picture.`);
  }
  return new Promise((resolve, reject) => {
    const [reader, image] = [new FileReader(), new Image()];
    reader.onload = () => (image.src = reader.result);
    image.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = image.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

function addFiles(files) {
  showError(null);
  // One after another, so that they keep their order.
  for (const file of files) {
    lastRead = lastRead
      .then(() => readPicture(file))
      .then((picture) => setPictures([...waitingPictures, picture]), showError);
  }
  $("prompt").focus();
}

export function acceptPictures() {
  $("files").accept = PICTURE_TYPES.join();
  $("choose").addEventListener("click", () => $("files").click());
  $("files").addEventListener("change", () => {
    addFiles($("files").files);
    $("files").value = ""; // or choosing the same file again would be no change
  });
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs put a picture of the copied text beside the text itself.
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
