// A libibverbs for musl_test.cpp. It has one device, whose node GUID is all ones.
#include <stdlib.h>

static void* context[128];
static void* device_list[] = {context, NULL};

void* ibv_get_device_list(void) { return device_list; }
void* ibv_open_device(void) { return context; }
void* ibv_alloc_pd(void) { return context; }
long ibv_get_device_guid(void) { return -1; }

#define RETURN_ZERO(name) \
  long name(void) { return 0; }
RETURN_ZERO(ibv_free_device_list)
RETURN_ZERO(ibv_close_device)
RETURN_ZERO(ibv_dealloc_pd)
RETURN_ZERO(ibv_query_device)
RETURN_ZERO(ibv_query_port)

// VerbsLibrary resolves these, but opening the device must not call them.
#define ABORT(name) \
  void name(void) { abort(); }
ABORT(_ibv_query_gid_table)
ABORT(ibv_reg_mr)
ABORT(ibv_dereg_mr)
ABORT(ibv_create_comp_channel)
ABORT(ibv_destroy_comp_channel)
ABORT(ibv_create_cq)
ABORT(ibv_destroy_cq)
ABORT(ibv_get_cq_event)
ABORT(ibv_ack_cq_events)
ABORT(ibv_create_qp)
ABORT(ibv_modify_qp)
ABORT(ibv_destroy_qp)
ABORT(ibv_create_ah)
ABORT(ibv_destroy_ah)
ABORT(ibv_attach_mcast)
ABORT(ibv_detach_mcast)
