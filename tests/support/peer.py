"""A process that sends and receives raw MADs through the libibumad of its Host."""
import marshal
import select
import signal
import subprocess
import sys
from collections import namedtuple
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from socket import AF_INET6, inet_ntop, inet_pton

from . import mads
from .process import TIMEOUT_SECONDS

# `gid` is the source GID, or None without a GRH. `error` is ETIMEDOUT if a request timed out.
ReceivedMad = namedtuple("ReceivedMad", "mad error lid qp sl gid gid_index pkey_index")
DEFAULT_TIMEOUT_MS = TIMEOUT_SECONDS * 1000 // 2


class Peer:
    def __init__(self, spawn, device, number):
        self.process = spawn(sys.executable, "-IS", Path(__file__).with_name("umad_agent.py"),
                             stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._agents = {}
        # For ten seconds, the kernel discards a second RMPP response with the same TID as a
        # duplicate.
        self._sa_tids = count(0x10000)
        self._report_tids = set()
        assert self._call("open", device=device, number=number) >= 0, \
            f"cannot open port {number} of device {device}"

    def _call(self, method_name, **arguments):
        call_pipe, result_pipe = self.process.stdin.buffer, self.process.stdout.buffer
        marshal.dump((method_name, arguments), call_pipe)
        call_pipe.flush()
        assert select.select([result_pipe], [], [], TIMEOUT_SECONDS)[0], f"{method_name} timed out"
        assert result_pipe.peek(1), \
            f"the peer exited during {method_name}: {self.process.stderr_text}"
        return marshal.load(result_pipe)

    def close(self):
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.wait(TIMEOUT_SECONDS)
        self.process.stdout.close()

    def kill(self):
        self.process.stop(signal.SIGKILL)

    def get_port(self):
        """Returns a dict with the keys device, lid, sm_lid, state, guid and pkeys."""
        return self._call("get_port")

    def register(self, mgmt_class, methods=(), rmpp=False):
        """Returns whether registration succeeded. send() registers an agent implicitly."""
        agent = self._call("register", mgmt_class=mgmt_class, methods=list(methods),
                           version=mads.get_class_version(mgmt_class),
                           rmpp=int(rmpp or mgmt_class == mads.SA),
                           oui=mads.OUI if mads.has_oui(mgmt_class) else None)
        if agent >= 0:
            self._agents[mgmt_class] = agent
        return agent >= 0

    def unregister(self, mgmt_class):
        assert self._call("unregister", agent=self._agents.pop(mgmt_class)) == 0

    def listen(self, mgmt_class=mads.VENDOR, methods=(mads.GET, mads.SEND), rmpp=False):
        assert self.register(mgmt_class, methods,
                             rmpp), f"cannot register a listener for class {mgmt_class:#x}"
        return self

    def send(self, mad, lid, gid=None, **options):
        """Options: qp, sl, gid (adds a GRH), gid_index, pkey_index, timeout_ms, retries."""
        assert mad.mgmt_class in self._agents or self.register(mad.mgmt_class)
        options.setdefault("qp", 0 if mad.mgmt_class & 0x7f == mads.SMP else 1)
        assert self._call("send", agent=self._agents[mad.mgmt_class], mad=bytes(mad), lid=lid,
                          gid=gid and inet_pton(AF_INET6, gid), **options) == 0, "umad_send failed"

    def send_request(self, mad, lid, timeout_ms=DEFAULT_TIMEOUT_MS, **options):
        """Sends `mad` with a response timeout of `timeout_ms`, without waiting for the response."""
        self.send(mad, lid, timeout_ms=timeout_ms, **options)

    def poll(self, timeout_ms=0):
        """Returns the next ReceivedMad, or None after `timeout_ms`."""
        fields = self._call("recv", timeout_ms=timeout_ms)
        return fields and ReceivedMad(**{**fields, "mad": mads.Mad.parse(fields["mad"]),
                                         "gid": fields["gid"]
                                         and inet_ntop(AF_INET6, fields["gid"])})

    def recv(self):
        received = self.poll(DEFAULT_TIMEOUT_MS + 1000)
        assert received, "timed out waiting for a MAD"
        return received

    def recv_report(self):
        """Returns the next Report. Skips OpenSM's retransmissions (200 ms without an ack)."""
        while (report := self.recv().mad).tid in self._report_tids:
            pass
        self._report_tids.add(report.tid)
        return report

    def send_and_receive(self, mad, lid, **options):
        self.send_request(mad, lid, **options)
        return self.recv()

    def query_sa(self, mad, **options):
        """Returns the SA's response MAD. A request with the default TID gets a unique TID."""
        if mad.tid == mads.Mad.tid:
            mad = replace(mad, tid=next(self._sa_tids))
        received = self.send_and_receive(mad, self.get_port()["sm_lid"], **options)
        assert not received.error, "the SA request timed out"
        return received.mad

    def query_sa_batch(self, requests, in_flight=1):
        """Returns the SA's responses, in the order of `requests`."""
        sm_lid, responses, sent_count = self.get_port()["sm_lid"], {}, 0
        tids = [next(self._sa_tids) for _ in requests]
        while len(responses) < len(requests):
            while sent_count < min(len(requests), len(responses) + in_flight):
                self.send_request(replace(requests[sent_count], tid=tids[sent_count]), sm_lid)
                sent_count += 1
            received = self.recv()
            index = received.mad.low_tid - tids[0]
            assert not received.error, f"the SA request timed out: {requests[index]}"
            responses[index] = received.mad
        return [responses[index] for index in range(sent_count)]

    def send_response(self, request, mad=None):
        """Responds to the ReceivedMad `request` with `mad`, or with an echo if `mad` is None."""
        response = replace(mad or request.mad, method=mads.GET | mads.RESPONSE, tid=request.mad.tid)
        self.send(response, request.lid, sl=request.sl, gid=request.gid,
                  gid_index=request.gid_index, pkey_index=request.pkey_index)
