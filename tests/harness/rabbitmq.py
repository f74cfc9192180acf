"""The `Broker` implementation for RabbitMQ, and AMQP helpers for the RabbitMQ-only tests."""

import asyncio
import contextlib
import itertools
import uuid
from concurrent.futures import ThreadPoolExecutor

import aiormq
from pamqp.commands import Basic

from tests.harness.broker import Broker
from tests.harness.ports import HOST
from tests.harness.rabbitmq_server import PortMapper, RabbitmqServer
from tests.harness.waiting import wait_until

_CONFIRM_BATCH_SIZE = 500  # messages published before their confirms are awaited

# AMQP counts only ready messages, so this queries each queue's process. The subject's queue is counted
# before and after the retry queues, because a retry can move to it in between.
_COUNT_UNFINISHED_EXPRESSION = """
Queues = [{element(4, amqqueue:get_name(Q)), Q} || Q <- rabbit_amqqueue:list()],
Count = fun(Q) -> case amqqueue:get_type(Q) of
    rabbit_quorum_queue ->
        Member = {element(1, amqqueue:get_pid(Q)), node()},
        case ra:leader_query(Member, fun rabbit_fifo:query_messages_total/1) of
            {ok, {_, N}, {_, _}} -> N;
            _ -> 1
        end;
    _ -> [{messages, N}] = rabbit_amqqueue:info(Q, [messages]), N
end end,
Sum = fun(Pattern) -> lists:sum([Count(Q) || {Name, Q} <- Queues, re:run(Name, Pattern) =/= nomatch]) end,
Before = Sum("^SUBJECT$"),
Delayed = Sum("^shf.SUBJECT_.*[.]retry[.]"),
Delayed + max(Before, Sum("^SUBJECT$"))
"""

# On 3.10, deleting a retry queue whose dead-letter worker is still starting kills the supervisor of all
# such workers, and no later retry queue works. So this waits for the workers, and restarts it.
_DELETE_QUEUES_EXPRESSION = """
[catch rabbit_amqqueue:delete(Q, false, false, <<"test">>) || Q <- rabbit_amqqueue:list()],
AwaitWorkers = fun Loop() ->
    Workers = [Pid || {_, Pid, _, _} <- supervisor:which_children(rabbit_fifo_dlx_sup)],
    case [Pid || Pid <- Workers, element(1, catch {ok, sys:get_state(Pid)}) =/= ok] of
        [] -> ok;
        _ -> Loop()
    end
end,
catch AwaitWorkers(),
supervisor:restart_child(rabbit_sup, rabbit_fifo_dlx_sup),
ok
"""

_FIND_LEADER_EXPRESSION = """
{ok, Q} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"QUEUE">>)),
case ra:members({element(1, amqqueue:get_pid(Q)), node()}, 200) of
    {ok, _, {_, Node}} -> Node;
    _ -> none
end
"""
_NODE_COUNTS = {"single": 1, "cluster": 3}


class RabbitMQ(Broker):
    name = "rabbitmq"
    max_payload = 1024 * 1024
    supports_fan_out = False
    has_sequence = False
    has_durable_consumer = False
    unsupported_settings = ("lease",)
    topologies = tuple(_NODE_COUNTS)

    def __init__(self, directory, node_count):
        self._port_mapper = PortMapper()
        self.nodes = [
            RabbitmqServer(directory / f"node{index}", self._port_mapper) for index in range(node_count)
        ]
        self.replicated = node_count > 1
        config_lines = [f"max_message_size = {self.max_payload}"]
        if self.replicated:
            config_lines += ["cluster_formation.peer_discovery_backend = classic_config"] + [
                f"cluster_formation.classic_config.nodes.{number} = {node.node_name}"
                for number, node in enumerate(self.nodes, 1)
            ]
        for node in self.nodes:
            node.config_lines = config_lines

    @classmethod
    def create(cls, directory, topology="single"):
        return cls(directory, _NODE_COUNTS[topology])

    @property
    def server(self):
        """The first running node, which is also the one that a new shf process connects to."""
        return next((node for node in self.nodes if node.is_running), self.nodes[0])

    def start(self):
        self._port_mapper.start()
        # Concurrently, because a node does not finish booting until a majority runs.
        with ThreadPoolExecutor() as executor:
            list(executor.map(RabbitmqServer.start, self.nodes))
        if self.replicated:
            wait_until(
                lambda: self.server.evaluate("length(rabbit_nodes:list_running())") == str(len(self.nodes))
            )

    def stop(self):
        for node in self.nodes:
            node.stop()

    def kill(self):
        for node in self.nodes:
            node.kill()
        self._port_mapper.kill()

    def kill_leader(self, subject):
        self.find_leader(subject).kill()

    def delete_stale_state(self):
        """Delete all queues, because each quorum queue slows down every later restart."""
        self.server.evaluate(_DELETE_QUEUES_EXPRESSION)

    @property
    def ports(self):
        return [node.port for node in self.nodes]

    def build_config(self, ports=None):
        urls = [f"amqp://{HOST}:{port}" for port in ports or self.ports]
        return {"rabbitmq": {"url": urls if len(urls) > 1 else urls[0]}}

    def create_subject(self, arguments=None):
        """Declare a quorum queue with the server's defaults and `arguments`, and return its name."""
        subject = f"orders-{uuid.uuid4().hex[:8]}"
        self.declare_queue(subject, {"x-queue-type": "quorum"} | (arguments or {}))
        return subject

    def publish_many(self, subject, bodies, headers=None, *, exchange="", **properties):
        """Publish `bodies`, each with a unique `message_id` unless `properties` sets one."""

        async def publish_all(channel):
            def publish_message(body):
                message_properties = Basic.Properties(headers=headers, delivery_mode=2, **properties)
                return channel.basic_publish(
                    body, exchange=exchange, routing_key=subject, properties=message_properties, wait=False
                )

            remaining = iter(bodies)
            while batch := list(itertools.islice(remaining, _CONFIRM_BATCH_SIZE)):
                await asyncio.gather(*map(publish_message, batch))

        self.run_on_channel(publish_all)

    def count_unfinished(self, subject):
        return int(self.server.evaluate(_COUNT_UNFINISHED_EXPRESSION.replace("SUBJECT", subject)))

    @contextlib.contextmanager
    def reject_dead_letters(self, subject):
        (dead_letter_queue,) = wait_until(
            lambda: [name for name in self.list_queues() if name.endswith(".dead")]
        )
        self.delete_queue(dead_letter_queue)
        self.declare_queue(dead_letter_queue, {"x-max-length": 0, "x-overflow": "reject-publish"})
        try:
            yield
        finally:
            self.delete_queue(dead_letter_queue)

    # RabbitMQ-specific methods.

    @property
    def url(self):
        return f"amqp://{HOST}:{self.server.port}"

    def find_leader(self, queue):
        """Wait until a running node leads the quorum queue `queue`, and return that node."""
        nodes_by_name = {f"'{node.node_name}'": node for node in self.nodes if node.is_running}
        expression = _FIND_LEADER_EXPRESSION.replace("QUEUE", queue)
        return wait_until(lambda: nodes_by_name.get(self.server.evaluate(expression)), f"a leader of {queue}")

    def run_on_channel(self, callback):
        """Run `await callback(channel)` on a new connection, and return its result."""

        async def run_callback():
            async with aiormq.connect(self.url) as connection:
                return await callback(await connection.channel())

        return asyncio.run(run_callback())

    def declare_queue(self, queue, arguments):
        self.run_on_channel(lambda channel: channel.queue_declare(queue, durable=True, arguments=arguments))

    def delete_queue(self, queue):
        self.run_on_channel(lambda channel: channel.queue_delete(queue))

    def count_ready(self, queue):
        return self.run_on_channel(lambda channel: channel.queue_declare(queue, passive=True)).message_count

    def list_queues(self):
        names = "[[element(4, amqqueue:get_name(Q)), 32] || Q <- rabbit_amqqueue:list()]"
        return self.server.evaluate(f"binary_to_list(iolist_to_binary([32 | {names}]))").strip('"').split()
