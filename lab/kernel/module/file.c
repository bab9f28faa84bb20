// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* The character device, whose open file owns an adapter. */
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/poll.h>

#include "adapter.h"

static struct miscdevice madproxy_device;

static int madproxy_open(struct inode *inode, struct file *file)
{
	struct adapter *adapter = ib_alloc_device(adapter, ib);

	if (!adapter)
		return -ENOMEM;
	adapter->ib.dev.parent = madproxy_get_parent(madproxy_device.this_device);
	mutex_init(&adapter->setup);
	init_waitqueue_head(&adapter->has_sent);
	INIT_LIST_HEAD(&adapter->sent);
	file->private_data = adapter;
	return stream_open(inode, file);
}

static int madproxy_release(struct inode *inode, struct file *file)
{
	struct adapter *adapter = file->private_data;
	struct device *parent = adapter->ib.dev.parent;
	struct madproxy_datagram unread;

	madproxy_remove_adapter(adapter);
	while (madproxy_pop_sent(adapter, &unread))
		;
	ib_dealloc_device(&adapter->ib);
	put_device(parent);
	return 0;
}

static long madproxy_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	struct adapter *adapter = file->private_data;
	struct madproxy_port port;
	int error;

	if (command != MADPROXY_SET_PORT)
		return -ENOTTY;
	if (copy_from_user(&port, (void __user *)argument, sizeof(port)))
		return -EFAULT;
	/* The core would take a name with a percent sign for a format. */
	if (port.name[sizeof(port.name) - 1] || strchr(port.name, '%'))
		return -EINVAL;
	mutex_lock(&adapter->setup);
	error = madproxy_set_port(adapter, &port);
	mutex_unlock(&adapter->setup);
	return error;
}

/* It never blocks. */
static ssize_t madproxy_read(struct file *file, char __user *buffer, size_t size, loff_t *offset)
{
	struct madproxy_datagram datagram;

	if (size != sizeof(datagram))
		return -EINVAL;
	if (!madproxy_pop_sent(file->private_data, &datagram))
		return -EAGAIN;
	return copy_to_user(buffer, &datagram, size) ? -EFAULT : size;
}

static ssize_t madproxy_write(struct file *file, const char __user *buffer, size_t size,
			      loff_t *offset)
{
	struct madproxy_datagram datagram;
	int error;

	if (size != sizeof(datagram))
		return -EINVAL;
	if (copy_from_user(&datagram, buffer, size))
		return -EFAULT;
	error = madproxy_receive(file->private_data, &datagram);
	return error ? error : size;
}

static __poll_t madproxy_poll(struct file *file, poll_table *table)
{
	struct adapter *adapter = file->private_data;

	poll_wait(file, &adapter->has_sent, table);
	return EPOLLOUT | (READ_ONCE(adapter->sent_count) ? EPOLLIN : 0);
}

static const struct file_operations madproxy_file_ops = {
	.owner = THIS_MODULE,
	.open = madproxy_open,
	.release = madproxy_release,
	.unlocked_ioctl = madproxy_ioctl,
	.read = madproxy_read,
	.write = madproxy_write,
	.poll = madproxy_poll,
};

static struct miscdevice madproxy_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "madproxy",
	.fops = &madproxy_file_ops,
	.mode = 0600,
};

static int __init madproxy_init(void)
{
	int error = madproxy_kinds_init();

	if (error)
		return error;
	error = misc_register(&madproxy_device);
	if (error)
		madproxy_kinds_exit();
	return error;
}

static void __exit madproxy_exit(void)
{
	misc_deregister(&madproxy_device);
	madproxy_kinds_exit();
}

module_init(madproxy_init);
module_exit(madproxy_exit);
MODULE_DESCRIPTION("An InfiniBand port for tests, whose QP0 and QP1 end in user space");
MODULE_LICENSE("Dual BSD/GPL");
