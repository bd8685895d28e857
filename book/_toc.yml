format: jb-book
root: index
parts:
  - caption: Nodules
    chapters:
      - file: primer
      - file: data
      - file: lesson_networks
      - file: lesson_resnet
      - file: comparison
      - file: comparison_better
      - file: radiologists
      - file: radiologists_chance
      - file: lesson_receptive_fields
      - file: visualization
      - file: visualization_saliency
  - caption: Feedback and wrong labels
    chapters:
      - file: lesson_memory
      - file: lesson_memory_training
      - file: adaptation
      - file: adaptation_better
      - file: lesson_inconsistency
      - file: noisy_labels
      - file: noisy_labels_cleaning
  - caption: Whole scans
    chapters:
      - file: lesson_unet
      - file: measuring
      - file: lesson_detection
      - file: lesson_detection_froc
      - file: your_scan
      - file: densitometry
      - file: lesson_conv_lstm
      - file: lesson_conv_lstm_cell
      - file: emphysema
      - file: emphysema_evidence
  - caption: Verdicts
    chapters:
      - file: findings
      - file: field
  - caption: Manual
    chapters:
      - file: running
      - file: own_data
      - file: own_training
      - file: model_card
      - file: cohorts
      - file: reviewing
      - file: datasets
      - file: own_models
      - file: methods
      - file: speed
      - file: teaching
      - file: contributing
  - caption: Reference
    chapters:
      - file: glossary
      - file: api
        sections:
          - file: api_data
          - file: api_networks
          - file: api_training
          - file: api_methods
          - file: api_results
      - file: references
