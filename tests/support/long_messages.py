"""Request and response exchanges that span several RMPP segments."""
import random

from . import mads

SEGMENT_SIZE = 256 - mads.VENDOR_DATA
# Exactly one segment, one byte more, and more segments than the kernel's window of 64.
SIZES = (SEGMENT_SIZE, SEGMENT_SIZE + 1, 150 * SEGMENT_SIZE + 7)


def exchange_long_messages(requester, server, lid, request_size, response_size, **route):
    """Both peers must have an RMPP agent. The sizes determine the payloads and the TID."""
    tid = request_size << 16 | response_size
    rng = random.Random(tid)
    request_payload, response_payload = (bytes(rng.choices(range(1, 256), k=size))
                                         for size in (request_size, response_size))
    requester.send_request(mads.make_rmpp_vendor_mad(request_payload, tid=tid), lid, **route)
    request = server.recv()
    assert request.mad.payload == request_payload
    server.send_response(request, mads.make_rmpp_vendor_mad(response_payload))
    response = requester.recv()
    assert (response.error, response.mad.payload) == (0, response_payload)
