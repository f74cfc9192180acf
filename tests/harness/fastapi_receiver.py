"""A FastAPI route with a JSON model, which logs each order. Arguments: HOST PORT LOG_FILE"""

import sys

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

app = FastAPI()


class Order(BaseModel):
    id: int


@app.post("/orders")
def create_order(order: Order):
    with open(sys.argv[3], "a") as log:
        print(order.model_dump_json(), file=log)


if __name__ == "__main__":
    uvicorn.run(app, host=sys.argv[1], port=int(sys.argv[2]), log_level="error")
