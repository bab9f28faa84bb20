// Removes secret keys and tenants' private data from a MAD before it is traced.
#pragma once

#include "mad/mad.hpp"

namespace madtun {

// Keeps the first 256 bytes, and zeroes every key in them: M_Key, SM_Key, ServiceKey, and the key
// that the BM, congestion control, device management and adapter vendors' classes put after the
// header. A key inside a vendor's own attribute cannot be recognised.
void mask_keys(Mad& mad);

// Copies the first 256 bytes, with the keys and a CM message's private data as zeroes. The RDMA-CM
// header of a request is kept. `output` has no secret at any time, so it may be shared memory.
void copy_without_secrets(const Mad& mad, Octets<kMadSize>& output);

}  // namespace madtun
