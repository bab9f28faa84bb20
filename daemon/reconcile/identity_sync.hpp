// Connects the VFs' identities (config/identities.hpp) to the state files and the running ports.
//
// A generated GUID is stored in its identity, and then passed to the router. A GUID from the SM
// goes the other way: the router stores it in state.db, and the identity receives it within
// ChangeQueue::kSyncInterval, before the next change, or from state.db at the next start.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/reconcile/reconciler.hpp"
#include "daemon/state/lease_table.hpp"
#include "daemon/state/vf_store.hpp"

namespace madtun {

// Validates the socket owners, which `madtund --check` cannot, and adds the stored VFs.
Config complete_config(Config config, const StoredVfs& stored);

// Calls assign_identities() with the system's clock and random source.
void assign_identities_now(Config& config, const std::set<std::string>& changed_vfs = {});

// Completes the file's configuration from `store`. A VF whose identity is missing or has no GUID,
// as after an upgrade, gets the GUID and the port of its alias in `state`. Writes nothing.
Config load_initial_config(Config config, VfStore& store, StateStore& state_store,
                           LeaseTable& leases);

Guid generate_guid();

// Replaces `active` identities by those of an edited or restored vfs.json. No suspension ends.
void merge_identities(VfIdentities& active, const VfIdentities& loaded);

// Sets the `device` of each identity whose VF is in `config`, if its [port] table is open.
void record_devices(VfIdentities& identities, const Config& config, const Reconciler& reconciler);

// Whether the identity is in use, and its GUID has yet to be assigned or may be assigned again.
bool can_sm_change_guid(const VfIdentity& identity, const Config& config);
std::vector<VfIdentity*> find_sm_identities(VfIdentities& identities, const Config& config);
// Copies the GUID of the identity's running VF, if it has one. Call on the routing thread.
void read_router_guid(const std::optional<PortSet::VfLocation>& location, VfIdentity& identity);
// A router knows only its own port's GUIDs, so it may accept one that another identity reserves.
// Generates a GUID for each identity that got such a GUID since `previous`, which has the same
// order. Returns whether there was any.
bool replace_reserved_guids(VfIdentities& identities, const VfIdentities& previous);

}  // namespace madtun
