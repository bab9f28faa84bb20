/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The interface of /dev/madtun_cm. An incompatible change needs new ioctl numbers. */
#ifndef MADTUN_CM_H
#define MADTUN_CM_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* A received CM MAD that matches a rule gets this class version instead of 2. */
#define MADTUN_CM_CLASS_VERSION 0x42

/* It is fixed, so that a unit's DeviceAllow= can name the device before the module is loaded. */
#define MADTUN_CM_MINOR 247

/* A message that has its recipient's communication ID is matched only by MADTUN_CM_LOCAL_ID. */
enum madtun_cm_rule_type {
	/* comm_id: the recipient's ID. */
	MADTUN_CM_LOCAL_ID,
	/*
	 * address: the packet's destination GID, or a REQ's primary remote port GID. On InfiniBand
	 * the subnet prefix is zero. On RoCE the rule applies to every VLAN.
	 */
	MADTUN_CM_GID,
	/* comm_id and the last 8 bytes of address: the sender's ID and CA GUID in a timeout REJ. */
	MADTUN_CM_REMOTE_ID,
	/*
	 * partition and address: the P_Key and the RDMA-CM header's destination in a REQ or
	 * SIDR_REQ. A zero address matches a SIDR_REQ whose service ID is not RDMA-CM's.
	 */
	MADTUN_CM_IP_ADDRESS,
};

/* The members that a type does not use must be zero. An IPv4 address is in its mapped form. */
struct madtun_cm_rule {
	__be64 node_guid; /* Unlike the device's name and index, it is the same after a reset. */
	__u8 port_number;
	__u8 type;
	__be16 partition; /* A P_Key without its membership bit. */
	__be32 comm_id;
	__u8 address[16];
};

#define MADTUN_CM_IOCTL_TYPE 0x1b /* That of the InfiniBand subsystem. */

/* Adding an existing rule, and removing an absent one, both succeed. */
#define MADTUN_CM_ADD_RULE _IOW(MADTUN_CM_IOCTL_TYPE, 0xc0, struct madtun_cm_rule)
#define MADTUN_CM_REMOVE_RULE _IOW(MADTUN_CM_IOCTL_TYPE, 0xc1, struct madtun_cm_rule)
/*
 * Adds a MADTUN_CM_LOCAL_ID rule for a new comm_id, and writes that to the argument. ib_cm cannot
 * use the ID until the rule is removed. Fails with ENODEV if no device has node_guid.
 */
#define MADTUN_CM_RESERVE_ID _IOWR(MADTUN_CM_IOCTL_TYPE, 0xc2, struct madtun_cm_rule)
/*
 * These two use only node_guid and port_number. The first marks all rules of the port as stale. A
 * stale rule still matches, and adding it again clears the mark. The second removes a bounded
 * number of stale rules, and returns 1 if more remain.
 */
#define MADTUN_CM_MARK_STALE _IOW(MADTUN_CM_IOCTL_TYPE, 0xc3, struct madtun_cm_rule)
#define MADTUN_CM_PRUNE_STALE _IOW(MADTUN_CM_IOCTL_TYPE, 0xc4, struct madtun_cm_rule)

#endif
