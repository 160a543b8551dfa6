package sandbox

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Patience is how long Await waits. It allows for a slow and busy machine.
const Patience = 3 * time.Minute

// fatal is an error that no waiting will mend.
type fatal struct{ error }

// Await retries check until it returns nil. If ctx or Patience ends first, the
// error names what was awaited and the check's last complaint.
func Await(ctx context.Context, what string, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, Patience)
	defer cancel()
	var complaint error
	for pause := 20 * time.Millisecond; ; pause = min(pause*3/2, 250*time.Millisecond) {
		err := check(ctx)
		if err == nil {
			return nil
		}
		if complaint == nil || ctx.Err() == nil {
			complaint = err
		}
		if _, hopeless := errors.AsType[fatal](err); hopeless {
			return fmt.Errorf("waiting for %s: %w", what, err)
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w: %w", what, ctx.Err(), complaint)
		case <-time.After(pause):
		}
	}
}
