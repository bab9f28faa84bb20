"""The subprocess of a Peer: executes libibumad calls that it receives as marshalled messages.

It has few imports, because most tests start several instances and imports are slow under emulation.
"""
import ctypes as c
import marshal
import struct
import sys

# Look up symbols in the global scope, because the library's handle would bypass LD_PRELOAD.
c.CDLL("libibumad.so.3", c.RTLD_GLOBAL)
umad = c.CDLL(None)

# struct ib_user_mad: the header in host byte order, then the address in network byte order.
HEADER = struct.Struct("=5I")
ADDRESS = struct.Struct(">IIH6B16sI2s6x")
MAD_OFFSET = HEADER.size + ADDRESS.size
GSI_QKEY = 0x80010000
ENOSPC = 28


class Port(c.Structure):
    _fields_ = [("ca_name", c.c_char * 20),
                *((name, c.c_uint) for name in
                  "number lid lmc sm_lid sm_sl state physical_state rate capabilities".split()),
                ("prefix", c.c_ubyte * 8), ("guid", c.c_ubyte * 8), ("pkeys_size", c.c_uint),
                ("pkeys", c.POINTER(c.c_uint16)), ("link_layer", c.c_char * 20)]


class Agent:
    def open(self, device, number):
        self.port_address = (device and device.encode(), number)
        umad.umad_init()
        self.fd = umad.umad_open_port(*self.port_address)
        return self.fd

    def get_port(self):
        port = Port()
        if umad.umad_get_port(*self.port_address, c.byref(port)) < 0:
            return None
        data = {"device": port.ca_name.decode(), "lid": port.lid, "sm_lid": port.sm_lid,
                "state": port.state, "guid": int.from_bytes(port.guid, "big"),
                "pkeys": port.pkeys[:port.pkeys_size]}
        umad.umad_release_port(c.byref(port))
        return data

    def register(self, mgmt_class, version, methods, rmpp, oui):
        bits = sum(1 << method for method in methods)
        mask = (c.c_uint64 * 2)(bits % 2**64, bits >> 64) if methods else None
        if oui is None:
            return umad.umad_register(self.fd, mgmt_class, version, rmpp, mask)
        return umad.umad_register_oui(self.fd, mgmt_class, rmpp, oui.to_bytes(3, "big"), mask)

    def unregister(self, agent):
        return umad.umad_unregister(self.fd, agent)

    def send(self, agent, mad, lid, qp, sl=0, gid=None, gid_index=0, pkey_index=0, timeout_ms=0,
             retries=0):
        address = ADDRESS.pack(qp, GSI_QKEY, lid, sl, 0, gid is not None, gid_index, 64, 0,
                               gid or bytes(16), 0, struct.pack("=H", pkey_index))
        buffer = c.create_string_buffer(bytes(HEADER.size) + address + mad)
        return umad.umad_send(self.fd, agent, buffer, len(mad), timeout_ms, retries)

    def recv(self, timeout_ms):
        length, result = c.c_int(256), -ENOSPC
        while result == -ENOSPC:
            buffer = c.create_string_buffer(MAD_OFFSET + length.value)
            result = umad.umad_recv(self.fd, buffer, c.byref(length), timeout_ms)
        if result < 0:
            return None
        qp, _, lid, sl, _, has_grh, gid_index, _, _, gid, _, pkey_index = ADDRESS.unpack_from(
            buffer, HEADER.size)
        return {"mad": buffer[MAD_OFFSET:MAD_OFFSET + length.value],
                "error": HEADER.unpack_from(buffer)[1], "lid": lid, "qp": qp, "sl": sl,
                "gid": gid if has_grh else None,
                "gid_index": gid_index, "pkey_index": struct.unpack("=H", pkey_index)[0]}


if __name__ == "__main__":
    agent = Agent()
    while sys.stdin.buffer.peek(1):
        method_name, arguments = marshal.load(sys.stdin.buffer)
        marshal.dump(getattr(agent, method_name)(**arguments), sys.stdout.buffer)
        sys.stdout.flush()
