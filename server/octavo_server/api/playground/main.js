// Starts the page.

import { startChat } from "./chat.js";
import { $ } from "./dom.js";
import { watchLoad } from "./gauges.js";
import { acceptImages } from "./images.js";
import { showModel } from "./server.js";

$("settings").open = matchMedia("(min-width: 761px)").matches;
$("key").addEventListener("change", showModel);
showModel();
startChat();
acceptImages();
watchLoad();
