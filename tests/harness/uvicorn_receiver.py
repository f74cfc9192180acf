"""See receivers.py. Arguments: HOST PORT LOG_FILE"""

import hashlib
import json
import sys

import uvicorn


def append_log_line(entry):
    with open(sys.argv[3], "a") as log:
        print(json.dumps(entry), file=log)


async def handle_request(scope, receive, send):
    digest, has_more = hashlib.sha256(), True
    while has_more:
        event = await receive()
        digest.update(event["body"])
        has_more = event["more_body"]
    append_log_line(
        {
            "method": scope["method"],
            "target": (scope["raw_path"] + b"?" + scope["query_string"]).decode(),
            "headers": [[name.decode(), value.decode("latin-1")] for name, value in scope["headers"]],
            "body_sha256": digest.hexdigest(),
        }
    )
    await send({"type": "http.response.start", "status": int(scope["path"][-3:]), "headers": []})
    await send({"type": "http.response.body"})


if __name__ == "__main__":
    uvicorn.run(handle_request, host=sys.argv[1], port=int(sys.argv[2]), lifespan="off", log_level="error")
