// libibverbs, loaded on first use, so that a guest on another transport does not need it.
//
// Posting, polling and arming are inline in <infiniband/verbs.h>, and use the context's function
// table. Calling any other function of that header would link the guest library against libibverbs,
// so it must be called through this class.
#pragma once

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <stdexcept>
#include <string>

#pragma weak dlvsym  // musl has no symbol versions, and the guest libraries must load there too.

namespace madtun {

class VerbsLibrary {
  // Converts to a pointer to the function `name`, and throws if the library lacks it. `version` is
  // required because most of these symbols also have an older version with different structures.
  struct Symbol {
    const char* name;
    const char* version = "IBVERBS_1.1";

    template <class Function>
    operator Function*() const {
      // The library is never unloaded.
      void* const library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
      if (library == nullptr) throw std::runtime_error(dlerror());
      void* const function =
          dlvsym != nullptr ? dlvsym(library, name, version) : dlsym(library, name);
      if (function == nullptr)
        throw std::runtime_error(std::string("libibverbs has no symbol ") + name);
      return reinterpret_cast<Function*>(function);
    }
  };

 public:
  decltype(&ibv_get_device_list) get_device_list = Symbol{"ibv_get_device_list"};
  decltype(&ibv_free_device_list) free_device_list = Symbol{"ibv_free_device_list"};
  decltype(&ibv_get_device_guid) get_device_guid = Symbol{"ibv_get_device_guid"};
  decltype(&ibv_open_device) open_device = Symbol{"ibv_open_device"};
  decltype(&ibv_close_device) close_device = Symbol{"ibv_close_device"};
  int (*query_port)(ibv_context*, uint8_t, ibv_port_attr*) = Symbol{"ibv_query_port"};
  decltype(&_ibv_query_gid_table) query_gid_table = Symbol{"_ibv_query_gid_table", "IBVERBS_1.11"};
  decltype(&ibv_alloc_pd) alloc_pd = Symbol{"ibv_alloc_pd"};
  decltype(&ibv_dealloc_pd) dealloc_pd = Symbol{"ibv_dealloc_pd"};
  decltype(&ibv_reg_mr) reg_mr = Symbol{"ibv_reg_mr"};
  decltype(&ibv_dereg_mr) dereg_mr = Symbol{"ibv_dereg_mr"};
  decltype(&ibv_create_comp_channel) create_comp_channel =
      Symbol{"ibv_create_comp_channel", "IBVERBS_1.0"};
  decltype(&ibv_destroy_comp_channel) destroy_comp_channel =
      Symbol{"ibv_destroy_comp_channel", "IBVERBS_1.0"};
  decltype(&ibv_create_cq) create_cq = Symbol{"ibv_create_cq"};
  decltype(&ibv_destroy_cq) destroy_cq = Symbol{"ibv_destroy_cq"};
  decltype(&ibv_get_cq_event) get_cq_event = Symbol{"ibv_get_cq_event"};
  decltype(&ibv_ack_cq_events) ack_cq_events = Symbol{"ibv_ack_cq_events"};
  decltype(&ibv_create_qp) create_qp = Symbol{"ibv_create_qp"};
  decltype(&ibv_modify_qp) modify_qp = Symbol{"ibv_modify_qp"};
  decltype(&ibv_destroy_qp) destroy_qp = Symbol{"ibv_destroy_qp"};
  decltype(&ibv_create_ah) create_ah = Symbol{"ibv_create_ah"};
  decltype(&ibv_destroy_ah) destroy_ah = Symbol{"ibv_destroy_ah"};
  decltype(&ibv_attach_mcast) attach_mcast = Symbol{"ibv_attach_mcast"};
  decltype(&ibv_detach_mcast) detach_mcast = Symbol{"ibv_detach_mcast"};
};

// Throws if the library cannot be loaded.
inline const VerbsLibrary& get_verbs() {
  static const VerbsLibrary library;
  return library;
}

}  // namespace madtun
