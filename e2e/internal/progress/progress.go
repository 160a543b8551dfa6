// Package progress tells the person who waits which long step is under way.
package progress

import (
	"fmt"
	"os"
	"time"
)

const reminderInterval = 20 * time.Second

// Step announces a step on standard error and runs it, with a reminder every
// so often that it is still going.
func Step(what string, run func() error) error {
	fmt.Fprintf(os.Stderr, "· %s\n", what)
	start := time.Now()
	result := make(chan error, 1)
	go func() { result <- run() }()

	reminders := time.NewTicker(reminderInterval)
	defer reminders.Stop()
	for {
		select {
		case err := <-result:
			if err != nil {
				return fmt.Errorf("%s: %w", what, err)
			}
			return nil
		case <-reminders.C:
			fmt.Fprintf(os.Stderr, "  still %s (%s)\n", what, time.Since(start).Round(time.Second))
		}
	}
}
