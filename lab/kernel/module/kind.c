// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * Properties of particular real adapters. A test writes these parameters, under
 * /sys/module/madproxy/parameters, before it adds an adapter.
 */
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/platform_device.h>

#include "adapter.h"

static bool grh_required;
module_param(grh_required, bool, 0644);
MODULE_PARM_DESC(grh_required, "The core sends nothing without a GRH, as for an mlx5 function");

static bool no_qp0;
module_param(no_qp0, bool, 0644);
MODULE_PARM_DESC(no_qp0, "The port has no QP0, as a multi-plane port has none");

static bool iov;
module_param(iov, bool, 0644);
MODULE_PARM_DESC(iov, "The device has an empty iov/ in sysfs, the sign of mlx4 with SR-IOV on");

static bool hfi1;
module_param(hfi1, bool, 0644);
MODULE_PARM_DESC(hfi1, "The device's driver has the name of Omni-Path's");

static bool on_pci;
module_param(on_pci, bool, 0644);
MODULE_PARM_DESC(on_pci, "The device is a child of the PCI function 0000:00:00.0");

static bool eight_guids;
module_param(eight_guids, bool, 0644);
MODULE_PARM_DESC(eight_guids, "The GID table has 8 entries, as that of an mlx5 port");

static struct platform_driver hfi1_driver = { .driver.name = "hfi1" };
static struct platform_device *hfi1_device;

int madproxy_kinds_init(void)
{
	const int error = platform_driver_register(&hfi1_driver);

	if (error)
		return error;
	hfi1_device = platform_device_register_simple("hfi1", PLATFORM_DEVID_NONE, NULL, 0);
	if (IS_ERR(hfi1_device))
		platform_driver_unregister(&hfi1_driver);
	return PTR_ERR_OR_ZERO(hfi1_device);
}

void madproxy_kinds_exit(void)
{
	platform_device_unregister(hfi1_device);
	platform_driver_unregister(&hfi1_driver);
}

int madproxy_get_guid_count(void)
{
	return eight_guids ? 8 : MADPROXY_GUIDS;
}

u32 madproxy_get_core_capabilities(void)
{
	return (RDMA_CORE_PORT_IBA_IB & ~(no_qp0 ? RDMA_CORE_CAP_IB_SMI : 0)) |
	       (grh_required ? RDMA_CORE_CAP_IB_GRH_REQUIRED : 0);
}

/* The caller puts the reference. */
struct device *madproxy_get_parent(struct device *default_parent)
{
	struct pci_dev *function = on_pci ? pci_get_domain_bus_and_slot(0, 0, 0) : NULL;

	if (function)
		return &function->dev;
	return get_device(hfi1 ? &hfi1_device->dev : default_parent);
}

struct kobject *madproxy_add_iov(struct ib_device *ib)
{
	return iov ? kobject_create_and_add("iov", &ib->dev.kobj) : NULL;
}
