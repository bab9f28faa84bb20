// Encodes CM messages from a Connection, and decodes them into one. The caller must check the size
// of private data. TIDs are zero, because the router assigns them.
#pragma once

#include "guest/rdmacm/cm/connection.hpp"

namespace madtun::rdmacm {

Mad make_req(const Connection& connection, Bytes private_data);
Mad make_rep(const Connection& connection, Bytes private_data);
Mad make_mra(const Connection& connection, uint8_t service_timeout);
Mad make_rej(const Connection& connection, uint16_t reason, Bytes private_data = {});
Mad make_sidr_req(const Connection& connection, Bytes private_data);
Mad make_sidr_rep(const Connection& connection, uint8_t status, Bytes private_data = {});

// `request` is a REQ or a SIDR_REQ.
void read_request(const Mad& request, Connection& connection);
void read_rep(const CmRep& rep, Connection& connection);
void read_sidr_rep(const CmSidrRep& rep, Connection& connection);

}  // namespace madtun::rdmacm
