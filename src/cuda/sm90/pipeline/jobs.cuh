// How a CTA learns its work. The scheduler warp turns tickets into jobs, and every other role follows the
// same ring of them, so no two can disagree.
#pragma once

#include "cuda/sm90/pipeline/stages.cuh"

namespace ng::sm90 {

// The job whose is_stop() holds ends the CTA's work.
template <class Job, int kSlots>
struct JobRing {
  Job jobs[kSlots];
  gpu::Ring<kSlots> barriers;
};

// One warp's place in that ring. The scheduler does `acquire() = job; publish();` and a reader does
// `for (JobCursor at(ring); at.wait(); at.release())`.
template <class Job, int kSlots>
struct JobCursor : Cursor {
  JobRing<Job, kSlots>& ring;

  __device__ __forceinline__ explicit JobCursor(JobRing<Job, kSlots>& of) : ring(of) {}

  __device__ __forceinline__ Job& job() const { return ring.jobs[slot]; }
  __device__ __forceinline__ uint64_t* full() const { return &ring.barriers.full[slot]; }
  __device__ __forceinline__ void advance() { Cursor::advance(kSlots); }

  __device__ __forceinline__ Job& acquire() const {
    ring.barriers.wait_empty(*this);
    return job();
  }
  __device__ __forceinline__ void publish() {
    gpu::warp_arrive(full());
    advance();
  }

  // Returns whether there is more work.
  __device__ __forceinline__ bool wait() const {
    ring.barriers.wait_full(*this);
    return !job().is_stop();
  }
  __device__ __forceinline__ void release() {
    ring.barriers.release(*this);
    advance();
  }
};

// Jobs that differ in cost are handed out by a counter in global memory. A ticket drawn early is one that an
// idle CTA cannot take, so the scheduler draws only just in time: when `lookahead` stages are still to load.
class Tickets {
 public:
  __device__ __forceinline__ explicit Tickets(int* counter) : counter_(counter) {}

  // The first ticket is asked for with draw() and collected with take().
  __device__ __forceinline__ void draw() { drawn_ = lane_index() == 0 ? atomicAdd(counter_, 1) : 0; }
  __device__ __forceinline__ int take() const { return uniform(drawn_); }

  // The ticket after a job of `stages` has been published, drawn once at most `due` stages are still to load.
  __device__ __forceinline__ int next(int stages, int due, int lookahead) {
    published_ += stages;
    if (!drawn_ahead_) {
      // Polling takes issue slots from the consumers, so the sleep follows what is left: no stage is quicker.
      constexpr int kStageNs = 100;
      for (int early; (early = backlog() - due) > 0;) __nanosleep(kStageNs * early);
      draw();
    }
    const int ticket = take();
    // Short jobs go by faster than a ticket comes back, so the next is drawn now if it will be due at once.
    // This job is taken to be as long as the last; the margin keeps a small lookahead from ever drawing
    // ahead.
    drawn_ahead_ = stages > 0 && backlog() + stages + 2 <= lookahead;
    if (drawn_ahead_) draw();
    return ticket;
  }

 private:
  __device__ __forceinline__ int backlog() const { return uniform(published_ - pipeline().stages_loaded); }

  int* counter_;
  int drawn_ = 0, published_ = 0;
  bool drawn_ahead_ = false;
};

}  // namespace ng::sm90
