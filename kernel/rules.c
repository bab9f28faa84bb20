// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * The table of rules, and the ioctls that change it.
 *
 * Rules persist after the file is closed and after their device is removed. While madtund is
 * stopped, a VF's MADs therefore match no agent and are discarded, and the peer retransmits them.
 */
#include <linux/module.h>
#include <linux/rhashtable.h>
#include <linux/uaccess.h>
#include <rdma/ib_cm.h>

#include "gid_query.h"
#include "rules.h"

#define MAX_RULE_COUNT (1 << 20)
#define PRUNE_BATCH_SIZE 128

/* It exists while it has a rule. */
struct port {
	struct list_head node;
	__be64 node_guid;
	u8 number;
	struct list_head current_rules, stale_rules;
};

struct rule {
	struct madtun_cm_rule key;
	struct rhash_head table_node;
	struct list_head port_node;
	struct ib_cm_id *reservation; /* An idle cm_id whose local ID is key.comm_id, or NULL. */
	struct rcu_head rcu;
};

static const struct rhashtable_params table_parameters = {
	.key_len = sizeof(struct madtun_cm_rule),
	.key_offset = offsetof(struct rule, key),
	.head_offset = offsetof(struct rule, table_node),
	.automatic_shrinking = true,
};

static DEFINE_MUTEX(rule_mutex); /* Serialises changes to the next four, except additions to devices. */
static DEFINE_XARRAY(devices); /* By ib_device.index. */
static LIST_HEAD(ports);
static struct rhashtable rule_table;
static unsigned int rule_count;
module_param(rule_count, uint, 0444);
MODULE_PARM_DESC(rule_count, "The current number of rules; do not set it");

static struct rule *find_rule(const struct madtun_cm_rule *key)
{
	return rhashtable_lookup_fast(&rule_table, key, table_parameters);
}

bool madtun_cm_has_rule(const struct madtun_cm_rule *key)
{
	return find_rule(key);
}

static bool is_valid_rule(const struct madtun_cm_rule *key)
{
	const bool has_address = memchr_inv(key->address, 0, sizeof(key->address));

	switch (key->type) {
	case MADTUN_CM_LOCAL_ID:
		return !key->partition && !has_address;
	case MADTUN_CM_GID:
		return !key->partition && !key->comm_id && has_address;
	case MADTUN_CM_REMOTE_ID:
		return !key->partition && !memchr_inv(key->address, 0, sizeof(__be64));
	case MADTUN_CM_IP_ADDRESS:
		return !key->comm_id && be16_to_cpu(key->partition) < 0x8000;
	default:
		return false;
	}
}

static struct rule *add_rule(struct port *port, const struct madtun_cm_rule *key)
{
	struct rule *rule = find_rule(key);
	int error;

	if (rule) {
		list_move(&rule->port_node, &port->current_rules);
		return rule;
	}
	if (!is_valid_rule(key))
		return ERR_PTR(-EINVAL);
	if (rule_count >= MAX_RULE_COUNT)
		return ERR_PTR(-ENOSPC);
	rule = kzalloc(sizeof(*rule), GFP_KERNEL_ACCOUNT);
	if (!rule)
		return ERR_PTR(-ENOMEM);
	rule->key = *key;
	error = rhashtable_insert_fast(&rule_table, &rule->table_node, table_parameters);
	if (error) {
		kfree(rule);
		return ERR_PTR(error);
	}
	list_add(&rule->port_node, &port->current_rules);
	rule_count++;
	return rule;
}

static void release_reservation(struct rule *rule)
{
	if (rule->reservation)
		ib_destroy_cm_id(rule->reservation);
	rule->reservation = NULL;
}

static void remove_rule(struct rule *rule)
{
	rhashtable_remove_fast(&rule_table, &rule->table_node, table_parameters);
	list_del(&rule->port_node);
	rule_count--;
	release_reservation(rule);
	kfree_rcu(rule, rcu);
}

/* ib_cm reports no event for an idle cm_id. */
static int ignore_cm_event(struct ib_cm_id *cm_id, const struct ib_cm_event *event)
{
	return 0;
}

/* ib_cm's IDs span all 32 bits, so only its own allocator can give one that it will not use. */
static int reserve_id(struct port *port, struct madtun_cm_rule *key)
{
	struct ib_device *device;
	struct ib_cm_id *cm_id;
	unsigned long index;
	struct rule *rule;

	if (key->type != MADTUN_CM_LOCAL_ID)
		return -EINVAL;
	xa_for_each(&devices, index, device)
		if (device->node_guid == key->node_guid)
			break;
	if (!device)
		return -ENODEV;
	cm_id = ib_create_cm_id(device, ignore_cm_event, NULL);
	if (IS_ERR(cm_id))
		return PTR_ERR(cm_id);
	key->comm_id = cm_id->local_id;
	rule = add_rule(port, key);
	if (IS_ERR(rule)) {
		ib_destroy_cm_id(cm_id);
		return PTR_ERR(rule);
	}
	rule->reservation = cm_id;
	return 0;
}

static bool prune_stale_rules(struct port *port)
{
	int count;

	for (count = 0; count < PRUNE_BATCH_SIZE && !list_empty(&port->stale_rules); count++)
		remove_rule(list_first_entry(&port->stale_rules, struct rule, port_node));
	return !list_empty(&port->stale_rules);
}

static struct port *find_or_add_port(const struct madtun_cm_rule *key)
{
	struct port *port;

	list_for_each_entry(port, &ports, node)
		if (port->node_guid == key->node_guid && port->number == key->port_number)
			return port;
	port = kzalloc(sizeof(*port), GFP_KERNEL_ACCOUNT);
	if (!port)
		return NULL;
	port->node_guid = key->node_guid;
	port->number = key->port_number;
	INIT_LIST_HEAD(&port->current_rules);
	INIT_LIST_HEAD(&port->stale_rules);
	list_add_tail(&port->node, &ports);
	return port;
}

static int execute_command(unsigned int command, struct port *port, struct madtun_cm_rule *key)
{
	struct rule *rule;

	switch (command) {
	case MADTUN_CM_ADD_RULE:
		return PTR_ERR_OR_ZERO(add_rule(port, key));
	case MADTUN_CM_REMOVE_RULE:
		rule = find_rule(key);
		if (rule)
			remove_rule(rule);
		return 0;
	case MADTUN_CM_RESERVE_ID:
		return reserve_id(port, key);
	case MADTUN_CM_MARK_STALE:
		list_splice_init(&port->current_rules, &port->stale_rules);
		return 0;
	case MADTUN_CM_PRUNE_STALE:
		return prune_stale_rules(port);
	default:
		return -ENOTTY;
	}
}

long madtun_cm_handle_gid_ioctl(void __user *argument)
{
	struct madtun_cm_gid_query query;
	struct ib_device *device;
	int error;

	if (copy_from_user(&query, argument, sizeof(query)))
		return -EFAULT;
	mutex_lock(&rule_mutex);
	device = xa_load(&devices, query.device_index);
	error = device ? madtun_cm_query_gid(device, &query) : -ENODEV;
	mutex_unlock(&rule_mutex);
	return !error && copy_to_user(argument, &query, sizeof(query)) ? -EFAULT : error;
}

long madtun_cm_handle_rule_ioctl(unsigned int command, void __user *argument)
{
	struct madtun_cm_rule key;
	struct port *port;
	int result = -ENOMEM;

	if (_IOC_SIZE(command) != sizeof(key))
		return -ENOTTY;
	if (copy_from_user(&key, argument, sizeof(key)))
		return -EFAULT;
	mutex_lock(&rule_mutex);
	port = find_or_add_port(&key);
	if (port) {
		result = execute_command(command, port, &key);
		if (list_empty(&port->current_rules) && list_empty(&port->stale_rules)) {
			list_del(&port->node);
			kfree(port);
		}
	}
	mutex_unlock(&rule_mutex);
	if (command == MADTUN_CM_RESERVE_ID && !result && copy_to_user(argument, &key, sizeof(key)))
		return -EFAULT;
	return result;
}

static int on_device_added(struct ib_device *device)
{
	return xa_insert(&devices, device->index, device, GFP_KERNEL);
}

static void release_reservations(struct list_head *rules, const struct ib_device *device)
{
	struct rule *rule;

	list_for_each_entry(rule, rules, port_node) {
		if (rule->reservation && rule->reservation->device == device)
			release_reservation(rule);
		cond_resched();
	}
}

/* A cm_id may not outlive its device. ib_cm allocates cyclically, so it reuses these IDs last. */
static void on_device_removed(struct ib_device *device, void *client_data)
{
	struct port *port;

	mutex_lock(&rule_mutex);
	xa_erase(&devices, device->index);
	list_for_each_entry(port, &ports, node) {
		release_reservations(&port->current_rules, device);
		release_reservations(&port->stale_rules, device);
	}
	mutex_unlock(&rule_mutex);
}

static struct ib_client client = {
	.name = KBUILD_MODNAME,
	.add = on_device_added,
	.remove = on_device_removed,
};

int madtun_cm_init_rules(void)
{
	int error = rhashtable_init(&rule_table, &table_parameters);

	if (error)
		return error;
	rule_count = 0;
	error = ib_register_client(&client);
	if (error)
		rhashtable_destroy(&rule_table);
	return error;
}

static void free_rule(void *rule, void *unused)
{
	kfree(rule);
}

void madtun_cm_destroy_rules(void)
{
	struct port *port, *next;

	ib_unregister_client(&client); /* This releases every reservation. */
	rhashtable_free_and_destroy(&rule_table, free_rule, NULL);
	list_for_each_entry_safe(port, next, &ports, node)
		kfree(port);
}
