// See receivers.py. Arguments: HOST PORT LOG_FILE [PEM_FILE]
// Over HTTP/2, the request header X-Fault selects a misbehavior.
import { createHash } from "node:crypto";
import { appendFileSync, readFileSync } from "node:fs";
import http from "node:http";
import http2 from "node:http2";

const [host, port, logFile, pemFile] = process.argv.slice(2);
let sessionCount = 0;

function injectFault(fault, stream) {
  stream.on("error", () => {});
  if (fault === "refuse-always" || (fault === "refuse-on-first-connection" && sessionCount === 1)) {
    stream.close(http2.constants.NGHTTP2_REFUSED_STREAM);
  } else if (fault === "reset") {
    stream.close(http2.constants.NGHTTP2_INTERNAL_ERROR);
  } else if (fault === "end-connection") {
    stream.session.destroy(new Error("injected"));
  } else if (fault === "endless-body") {
    stream.respond({ ":status": 200 });
    const writeChunk = (error) => error || stream.write(Buffer.alloc(16384), writeChunk);
    writeChunk();
  } else if (fault === "large-header") {
    stream.respond({ ":status": 200, "x-large": "a".repeat(40_000) }, { endStream: true });
  } else {
    return ["hang", "accept-early", "echo"].includes(fault);
  }
  return true;
}

function handleRequest(request, response) {
  const { method, url: target, rawHeaders } = request;
  const headers = rawHeaders.flatMap((name, index) => (index % 2 ? [] : [[name, rawHeaders[index + 1]]]));
  const digest = createHash("sha256");
  const fault = request.headers["x-fault"];
  if (fault === "reject-early") {
    request.stream.on("error", () => {}).on("data", () => {});
    setTimeout(() => request.stream.pause().respond({ ":status": 413 }, { endStream: true }));
    return;
  } else if (fault === "accept-early") {
    request.stream.respond({ ":status": 202 });
    request.stream.end("accepted");
  } else if (fault === "echo") {
    request.pipe(response);
  }
  request.on("data", (chunk) => digest.update(chunk));
  request.on("end", () => {
    const entry = { method, target, headers, body_sha256: digest.digest("hex"), port: request.socket.remotePort };
    appendFileSync(logFile, JSON.stringify(entry) + "\n");
    if (!request.stream || !injectFault(fault, request.stream)) {
      response.writeHead(Number(target.split("?")[0].slice(-3))).end();
    }
  });
}

const pem = pemFile && readFileSync(pemFile);
const server = pem ? http2.createSecureServer({ key: pem, cert: pem }, handleRequest) : http.createServer(handleRequest);
server.on("session", () => sessionCount++).listen(Number(port), host);
