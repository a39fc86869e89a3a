// Threads that share out a kernel's tasks.
//
// A pass calls hundreds of kernels of some 20 µs each, and waking a sleeping thread takes as long.
// So a worker keeps looking for work for a while, and yields to any other thread meanwhile.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

namespace jaxdiff {

// Its workers never end, so it must never be destroyed.
class Pool {
 public:
  explicit Pool(int threads) : threads_(threads) {}

  [[nodiscard]] int64_t threads() const { return threads_; }

  // Calls task(0) … task(count − 1), and returns when all are done. The caller takes part.
  void Run(int64_t count, bool is_worth_sharing, const std::function<void(int64_t)>& task) {
    if (count < 2 || !is_worth_sharing) {
      for (int64_t index = 0; index < count; ++index) task(index);
      return;
    }
    const std::lock_guard one_caller(running_);
    // Started here, the workers inherit XLA's treatment of subnormal numbers.
    for (; started_ < threads_; ++started_) std::thread([this] { Work(); }).detach();
    task_ = &task;
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (asleep_ > 0) {
      const std::lock_guard lock(sleeping_);
      wake_.notify_all();
    }
    RunUnclaimed();
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  // A claim keeps `Run` from returning, so `task_` and `count_` are those of the claimed task.
  void RunUnclaimed() {
    for (int64_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      (*task_)(count_ - left);
      --unfinished_;
      left = unclaimed_;
    }
  }

  [[noreturn]] void Work() {
    using Clock = std::chrono::steady_clock;
    while (true) {
      const auto patience = Clock::now() + std::chrono::milliseconds(1);
      while (unclaimed_ == 0 && Clock::now() < patience) std::this_thread::yield();
      if (unclaimed_ == 0) {
        std::unique_lock lock(sleeping_);
        ++asleep_;
        wake_.wait(lock, [this] { return unclaimed_ > 0; });
        --asleep_;
      }
      RunUnclaimed();
    }
  }

  const int64_t threads_;
  int64_t started_ = 1;
  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<int> asleep_ = 0;
  std::mutex running_;
  std::mutex sleeping_;
  std::condition_variable wake_;
};

}  // namespace jaxdiff
