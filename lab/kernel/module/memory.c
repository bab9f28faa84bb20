// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* Memory regions. Each is pinned and mapped contiguously into the kernel, so a transfer is a copy. */
#include <linux/vmalloc.h>
#include <rdma/ib_umem.h>

#include "queues.h"

#define LOCAL_DMA_KEY 0

struct memory_region {
	struct ib_mr ib;
	struct ib_umem *umem;
	void *mapping;
	u64 iova;
	int access;
};

/* By key, for all adapters. A region's L_Key equals its R_Key. */
static DEFINE_XARRAY_ALLOC1(regions);
static u32 next_key;

static void *map_pages(struct ib_umem *umem)
{
	struct page **pages = kvcalloc(ib_umem_num_pages(umem), sizeof(*pages), GFP_KERNEL);
	struct sg_page_iter iterator;
	unsigned int page_count = 0;
	void *mapping;

	if (!pages)
		return NULL;
	for_each_sgtable_page(&umem->sgt_append.sgt, &iterator, 0)
		pages[page_count++] = sg_page_iter_page(&iterator);
	mapping = vmap(pages, page_count, VM_MAP, PAGE_KERNEL);
	kvfree(pages);
	return mapping;
}

static void free_region(struct memory_region *region)
{
	vunmap(region->mapping);
	ib_umem_release(region->umem);
	kfree(region);
}

static struct ib_mr *reg_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 iova, int access,
				 struct ib_udata *udata)
{
	struct ib_umem *umem = ib_umem_get(pd->device, start, length, access);
	struct memory_region *region;

	if (IS_ERR(umem))
		return ERR_CAST(umem);
	region = kmalloc(sizeof(*region), GFP_KERNEL);
	if (!region) {
		ib_umem_release(umem);
		return ERR_PTR(-ENOMEM);
	}
	*region = (struct memory_region){
		.ib.pd = pd, .umem = umem, .mapping = map_pages(umem), .iova = iova, .access = access,
	};
	if (!region->mapping || xa_alloc_cyclic(&regions, &region->ib.lkey, region, xa_limit_31b,
						&next_key, GFP_KERNEL) < 0) {
		free_region(region);
		return ERR_PTR(-ENOMEM);
	}
	region->ib.rkey = region->ib.lkey;
	return &region->ib;
}

static int dereg_mr(struct ib_mr *mr, struct ib_udata *udata)
{
	/* The lock excludes a transfer that has already found the region. */
	spin_lock_irq(&madproxy_lock);
	xa_erase(&regions, mr->lkey);
	spin_unlock_irq(&madproxy_lock);
	free_region(container_of(mr, struct memory_region, ib));
	return 0;
}

/* Kernel consumers use LOCAL_DMA_KEY, but the core starts ib_mad only if this operation exists. */
static struct ib_mr *get_dma_mr(struct ib_pd *pd, int access)
{
	return ERR_PTR(-EOPNOTSUPP);
}

static void *translate_address(const struct queue_pair *qp, const struct ib_sge *sge, int access)
{
	const struct memory_region *region;
	u64 offset;

	if (sge->lkey == LOCAL_DMA_KEY) {
		const bool is_local = !(access & ~IB_ACCESS_LOCAL_WRITE);

		return is_local && !qp->is_user ? (void *)(uintptr_t)sge->addr : NULL;
	}
	region = xa_load(&regions, sge->lkey);
	if (!region || region->ib.pd != qp->ib.pd || (access & ~region->access))
		return NULL;
	offset = sge->addr - region->iova;
	if (offset > region->umem->length || sge->length > region->umem->length - offset)
		return NULL;
	return region->mapping + ib_umem_offset(region->umem) + offset;
}

/* Fails if an SGE's key, range or protection domain is invalid, or its region lacks `access`. */
bool madproxy_map_buffers(const struct queue_pair *qp, const struct ib_sge *sges, int sge_count,
			  int access, struct buffer_list *buffers)
{
	*buffers = (struct buffer_list){};
	for (; sge_count > 0; sges++, sge_count--) {
		void *address = translate_address(qp, sges, access);

		if (!sges->length)
			continue;
		if (!address)
			return false;
		buffers->parts[buffers->count++] = (struct kvec){ address, sges->length };
		buffers->length += sges->length;
	}
	return true;
}

/* `destination` must have at least offset + source->length bytes. */
void madproxy_copy_buffers(const struct buffer_list *destination, size_t offset,
			   const struct buffer_list *source)
{
	const struct kvec *part;
	struct iov_iter iterator;

	iov_iter_kvec(&iterator, READ, destination->parts, destination->count, destination->length);
	iov_iter_advance(&iterator, offset);
	for (part = source->parts; part < source->parts + source->count; part++)
		WARN_ON_ONCE(_copy_to_iter(part->iov_base, part->iov_len, &iterator) != part->iov_len);
}

const struct ib_device_ops madproxy_memory_ops = {
	.get_dma_mr = get_dma_mr,
	.reg_user_mr = reg_user_mr,
	.dereg_mr = dereg_mr,
};
