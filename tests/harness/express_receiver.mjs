// An Express route with the default JSON parser, which logs each order. Arguments: HOST PORT LOG_FILE
import { appendFileSync } from "node:fs";
import { createRequire } from "node:module";

// scripts/test installs it there.
const express = createRequire(new URL("../../.tools/express/", import.meta.url))("express");
const [host, port, logPath] = process.argv.slice(2);

express()
  .use(express.json())
  .post("/orders", (request, response) => {
    appendFileSync(logPath, JSON.stringify({ id: request.body.id }) + "\n");
    response.end();
  })
  .listen(Number(port), host);
