#pragma once

#include "transport/network_engine.h"

namespace myext {

// Moves a large message in pieces, a few at a time. So both ends see it move, and notices and other messages
// do not queue behind all of it. `on_piece(bytes)` runs for each one that is through.
void move_in_pieces(NetworkEngine& engine, const NetworkEngine::Request& request,
                    std::function<void(size_t)> on_piece, NetworkEngine::Done done);

}  // namespace myext
