/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* /dev/madproxy, the interface for the relay. Each open is one adapter with one InfiniBand port. */
#ifndef MADPROXY_H
#define MADPROXY_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* The tables are as long as those of an ibsim port. */
#define MADPROXY_PKEYS 32
#define MADPROXY_GUIDS 32
#define MADPROXY_MAD_SIZE 256

struct madproxy_port {
	char name[32];
	__be64 node_guid;
	__be64 system_guid;
	__be64 subnet_prefix;
	__be64 guids[MADPROXY_GUIDS];
	__u16 pkeys[MADPROXY_PKEYS];
	__u32 capabilities;
	__u16 lid;
	__u16 sm_lid;
	__u8 state;
	__u8 physical_state;
	__u8 lmc;
	__u8 sm_sl;
	__u8 reregistration_count; /* A change stands for a Set(PortInfo) with ClientReregister. */
	__u8 reserved[3];
};

/*
 * The first call registers the adapter, and closing the file removes it. A later call raises an
 * event for each difference, and returns once the kernel's caches have the new tables.
 */
#define MADPROXY_SET_PORT _IOW(0x1b, 0xf0, struct madproxy_port)

/* read() returns a datagram that the kernel has sent, and write() injects one. */
struct madproxy_datagram {
	__u8 peer_gid[16];
	__u32 local_qp;
	__u32 peer_qp;
	__u32 flow_label;
	__u16 peer_lid;
	__u16 pkey_index;
	__u8 sl;
	__u8 path_bits;
	__u8 has_grh;
	__u8 gid_index;
	__u8 hop_limit;
	__u8 traffic_class;
	__u8 reserved[2];
	__u8 mad[MADPROXY_MAD_SIZE];
};

#endif
