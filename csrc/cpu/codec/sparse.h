// Codes a `sparse` chunk: a delta that leaves out nearly all the elements that did not change.
//
// A training step moves small weights often and large ones seldom. So the elements of the base
// below a threshold exponent are all *selected*, and for each exponent from there up a list says
// which changed. Only the selected elements go through rANS, as a `delta` chunk.
#pragma once

#include <optional>

#include "cpu/codec/ans.h"

namespace unweight::sparse {

// The room that the encoder needs.
size_t encoded_bound(size_t elements, size_t width);

// Returns the bytes written, which are 0 if no element changed, or nothing if a `delta` chunk would
// be smaller or hardly slower. `copy` is null, or `base` itself, which a chunk is then applied to.
std::optional<size_t> encode(const ans::LaneKernels& kernels, const ans::Header& header,
                             const uint8_t* source, const uint8_t* base, uint8_t* chunk,
                             uint8_t* copy);

// `out` may be `base` itself, and then only the changed elements are written.
void decode(const ans::LaneKernels& kernels, const uint8_t* chunk, size_t chunk_bytes,
            const uint8_t* base, uint8_t* out, size_t out_bytes);

}  // namespace unweight::sparse
