#include "transport/network/bulk.h"

#include <mutex>
#include <utility>

namespace myext {
namespace {

class BulkTransfer : public std::enable_shared_from_this<BulkTransfer> {
 public:
  BulkTransfer(NetworkEngine& engine, const NetworkEngine::Request& request,
               std::function<void(size_t)> on_piece, NetworkEngine::Done done)
      : engine_(engine), rest_(request), on_piece_(std::move(on_piece)), done_(std::move(done)) {}

  void start() {
    const std::scoped_lock lock(mutex_);
    do {
      post_piece();
    } while (in_flight_ < kPiecesInFlight && !rest_.data.empty());
  }

 private:
  static constexpr size_t kPieceBytes = 512 * kKiB;
  static constexpr int kPiecesInFlight = 4;

  void post_piece() {
    NetworkEngine::Request piece = rest_;
    piece.data = window(rest_.data, 0, kPieceBytes);
    rest_.data = rest_.data.subspan(piece.data.size());
    ++in_flight_;
    engine_.begin(piece, [self = shared_from_this(), bytes = piece.data.size()](bool succeeded) {
      self->end_piece(bytes, succeeded);
    });
  }

  void end_piece(size_t bytes, bool succeeded) {
    std::unique_lock lock(mutex_);
    --in_flight_;
    intact_ = intact_ && succeeded;
    if (intact_) on_piece_(bytes);
    if (intact_ && !rest_.data.empty()) post_piece();
    if (in_flight_ > 0) return;
    lock.unlock();
    std::exchange(done_, nullptr)(intact_);
  }

  NetworkEngine& engine_;
  std::mutex mutex_;
  NetworkEngine::Request rest_;
  const std::function<void(size_t)> on_piece_;
  NetworkEngine::Done done_;
  int in_flight_ = 0;
  bool intact_ = true;
};

}  // namespace

void move_in_pieces(NetworkEngine& engine, const NetworkEngine::Request& request,
                    std::function<void(size_t)> on_piece, NetworkEngine::Done done) {
  std::make_shared<BulkTransfer>(engine, request, std::move(on_piece), std::move(done))->start();
}

}  // namespace myext
